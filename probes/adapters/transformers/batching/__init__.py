"""Guards the continuous batching of `generate_batch` and `transformers serve`."""
