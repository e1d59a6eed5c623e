"""Runs compilable methods on OpenVINO or CUDA."""
