"""Sampling, reading and augmenting images for a model."""
