"""The transmitter service: it encodes HTTP requests, and sends the frames to the channel service."""
