"""Model soups: the mean of the weights of runs that share a start."""
