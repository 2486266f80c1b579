"""Learning methods: one file each, stating its losses and nothing else. See `contract`."""
