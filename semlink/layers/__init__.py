"""Neural network layers that the tasks share."""
