"""Follows the KV-cache events of workers and external backends, and scores which pod has a prompt cached."""
