"""The HTTP client, and the interface that it shares with `Link`. Importing them does not load torch."""
