"""The drafter: draft policies, and building the corpora that they draft from."""
