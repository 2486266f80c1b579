"""Jobs for spawned processes, which cannot import a test module."""

import sys


def mark_first_row(catalogue):
    assert catalogue.read(0).size == (16, 16)
    catalogue.rows["label"][0] = 42


def read_first_row(catalogue):
    sys.exit(int(catalogue.label_ids[0]))
