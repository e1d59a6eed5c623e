"""The unified model, its checkpoint format and its identity."""
