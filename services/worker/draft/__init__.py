"""Drafting for a batch, within what a step can afford."""
