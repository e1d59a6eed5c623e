"""The receiver service: a named edge device."""
