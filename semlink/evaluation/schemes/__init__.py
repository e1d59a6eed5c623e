"""The transmission schemes that an experiment compares."""
