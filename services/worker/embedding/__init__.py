"""The worker of an embedding or reranking model."""
