"""HTTP: each API dialect translates its bodies to a `Generation`, and the events back."""
