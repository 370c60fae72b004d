"""What follows a NaN in vLLM: the search for its origin, and the scrubbing of its blocks."""
