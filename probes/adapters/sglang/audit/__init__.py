"""The KV audit on SGLang. Each rank compares its own shard, and all act on the joint result."""
