"""Decoding KV-cache events, and indexing which pod holds which prefix."""
