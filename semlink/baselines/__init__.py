"""Source codecs and coded links for the digital baselines."""
