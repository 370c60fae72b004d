"""The HTTP and gRPC front ends."""
