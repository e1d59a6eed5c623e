"""Fine-tuning of components on the link's tasks."""
