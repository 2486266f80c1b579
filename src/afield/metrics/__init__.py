"""Metrics over predictions. Nothing here imports torch."""
