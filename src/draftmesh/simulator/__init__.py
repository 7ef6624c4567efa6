"""The simulator behind `draftmesh replay`, which predicts the gain of speculation from a log of requests."""
