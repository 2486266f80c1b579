"""Images on disk or in memory: catalogue, decoding, splits, batches and downloads."""
