"""The runtimes that compute a network's features and logits."""
