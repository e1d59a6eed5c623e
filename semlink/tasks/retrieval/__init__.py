"""Image retrieval."""
