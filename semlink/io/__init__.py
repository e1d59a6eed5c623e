"""File formats and safe file access."""
