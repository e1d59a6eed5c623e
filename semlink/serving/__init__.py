"""What the services share: HTTP and gRPC plumbing, the process lifecycle, and the local launcher."""
