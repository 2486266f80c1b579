"""Listing the images of a folder, a manifest or a PyTorch data set."""
