"""Finding images that are copies of each other, though resized, recompressed or cropped."""
