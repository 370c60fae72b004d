"""Has vLLM compute a request again: for a NaN's origin, or to audit its KV."""
