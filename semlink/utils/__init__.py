"""Helpers that have no knowledge of the link."""
