"""The machinery of `draftmesh batch`: its input rows, its resumable output, and the run that sends the requests."""
