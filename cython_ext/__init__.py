"""The compiled core. Nothing here imports torch."""
