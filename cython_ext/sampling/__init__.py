"""Vectorized passes over a row of logits."""
