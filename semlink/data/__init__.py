"""Data sets, augmentation and the feature cache."""
