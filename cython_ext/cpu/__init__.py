"""The CPU forward pass."""
