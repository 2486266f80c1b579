"""Turning a benchmark's published files into a folder `domain/class/image`."""
