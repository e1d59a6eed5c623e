"""The text reconstruction task."""
