"""Runnable experiments. Each is a module: python -m examples.NAME --help."""
