"""Optional speed-ups of training."""
