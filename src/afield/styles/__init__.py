"""Stylization: mixing feature statistics between the images of a batch, in training only."""
