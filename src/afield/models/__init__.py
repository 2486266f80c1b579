"""Backbones behind one interface, and their pretrained weights."""
