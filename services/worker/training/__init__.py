"""Training a head from the rows that the engine has verified."""
