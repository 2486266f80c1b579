"""`explain` and `restyle`: pictures of what a model computes."""
