"""Drafts, verifies and samples on one device: token ids in, token ids out."""
