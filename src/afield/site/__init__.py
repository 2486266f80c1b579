"""A site: its images, labels and model versions in one folder, and a web app for them."""
