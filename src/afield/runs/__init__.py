"""One run, from settings and data to a finished folder."""
