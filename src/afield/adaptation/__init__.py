"""Taking a model to a new site."""
