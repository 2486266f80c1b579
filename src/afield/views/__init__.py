"""What people look at: plots and HTML pages."""
