"""Reproductions of the U-DeepSC paper's experiments with semlink."""
