"""The loop, and what it owns: optimizers, precision, averaging, selection and checkpoints."""
