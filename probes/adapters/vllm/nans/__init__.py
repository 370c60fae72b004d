"""Has vLLM compute a request again, uncompiled and watched, to find where its NaN was born."""
