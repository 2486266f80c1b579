"""Cross-validation over domains."""
