"""What `draftmesh train` runs: reading its input, collecting examples from the model, and publishing the head."""
