"""The built-in inference server, with named hook points."""
