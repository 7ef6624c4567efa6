"""Follows the KV-cache events of engines, and says which pod holds a prompt."""
