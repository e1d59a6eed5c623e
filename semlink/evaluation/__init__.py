"""Sweeps of transmission schemes over data sets, and their reports."""
