"""Corpora built from files on this machine, for `ingest`, `replay` and `up --corpus`."""
