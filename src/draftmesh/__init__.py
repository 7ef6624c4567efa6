"""Lossless speculative decoding, drafted from your own text."""
