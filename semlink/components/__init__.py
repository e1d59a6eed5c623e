"""Semantic model components: low-rank adapters, their file format, fine-tuning and delivery."""
