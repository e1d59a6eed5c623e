"""The physical layer: channel models, channel estimation, equalizers, channel coding and link adaptation."""
