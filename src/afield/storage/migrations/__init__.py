"""Stored files of earlier releases, brought to today's formats as they are read.

Each module has one function for each step of a format. Files on disk are never changed, and the
rest of afield knows today's formats only. Nothing here imports torch.
"""
