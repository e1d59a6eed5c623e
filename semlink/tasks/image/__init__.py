"""Image reconstruction: joint source-channel coding (JSCC) of 8 × 8 blocks."""
