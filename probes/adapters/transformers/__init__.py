"""Guards transformers: `generate()`, and the continuous batching behind its server."""
