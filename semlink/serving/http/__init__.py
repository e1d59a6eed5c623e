"""The HTTP stack of the transmitter and the base station."""
