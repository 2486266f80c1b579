"""What afield stores, and the rules for replacing it."""
