"""Sweeps: from a plan to finished runs."""
