"""Typed requests, responses and frame headers. Importing them does not load torch."""
