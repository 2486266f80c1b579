"""`distill`: a small student that predicts as a teacher does."""
