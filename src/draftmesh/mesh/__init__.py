"""The whole mesh on one machine, as an object that a command or a benchmark can embed. Start at `mesh.py`."""
