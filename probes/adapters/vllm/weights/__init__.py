"""Names the weights of a vLLM model, and checks them whenever they change."""
