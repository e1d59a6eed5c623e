"""The channel emulator: applies y = Hx + n between the transmitter and the receivers."""
