"""The tasks: their declarations, task-specific networks, metrics and training steps."""
