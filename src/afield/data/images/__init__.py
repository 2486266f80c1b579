"""Decoding one image to 8-bit RGB."""
