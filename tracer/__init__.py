"""Settings, policies, records, the trace file and its diagnosis. Never imports torch."""
