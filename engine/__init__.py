"""The built-in server: batched, asynchronous speculative decoding with named hook points."""
