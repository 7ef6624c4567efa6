"""From a `Generation` to what workers take: token ids and a grammar."""
