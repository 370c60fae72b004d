"""Compares a request's KV cache with what the engine computes from its tokens a second time."""
