"""Turns documents into a suffix-automaton snapshot and publishes it."""
