"""Latency, throughput and soak harnesses."""
