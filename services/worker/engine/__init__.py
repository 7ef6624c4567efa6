"""The step loop: continuous batching, the paged KV cache, and verifying drafts."""
