"""The model file, and using a trained model."""
