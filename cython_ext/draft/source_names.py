"""What the numbers in a draft's `sources` mean."""

SOURCES = ("prompt", "history", "corpus", "prediction", "recycled", "grammar", "draft_model", "mtp", "head")
"""Names of the draft sources, by the number that the drafter gives them."""
PREDICTED = 64
"""A bit that is added to a node's source if the prediction proposed it, whichever source got the credit."""
