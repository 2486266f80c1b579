"""`afield serve`: a model behind HTTP. Nothing here imports torch."""
