"""Model soups: the mean of the weights of runs that began with the same weights."""
