"""Dense prediction: segmentation and detection."""
