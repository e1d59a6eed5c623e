"""The content-adaptive image codec: each 16 × 16 block selects its transform and its symbol count."""
