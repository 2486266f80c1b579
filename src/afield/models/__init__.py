"""Backbones behind one contract, and their pretrained weights."""
