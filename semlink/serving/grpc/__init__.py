"""gRPC clients, servers and serialization."""
