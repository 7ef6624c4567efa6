"""Rounding weights as they are loaded."""
