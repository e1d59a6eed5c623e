"""The transmitter, the receiver, and the in-process link that joins them."""
