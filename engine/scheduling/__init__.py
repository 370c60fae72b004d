"""Decides which requests run in a step, and in which KV blocks."""
