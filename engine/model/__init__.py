"""Llama, Qwen2 and Qwen3 over a paged KV cache."""
