"""Manifests: files that list images with their labels."""
