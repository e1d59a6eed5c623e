"""Training of the unified model from a recipe."""
