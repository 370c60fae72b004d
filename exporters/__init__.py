"""Trace records as OpenTelemetry spans, Jaeger files and Prometheus metrics."""
