"""The indexes that drafts come from."""
