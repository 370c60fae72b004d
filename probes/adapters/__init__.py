"""One adapter for each engine. They use only the public names of `tokensan.probes`."""
