"""Scoring a model on labelled images."""
