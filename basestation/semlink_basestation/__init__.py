"""The base station service: components and galleries for the receivers."""
