"""The two model paths: `llama` on our own kernels, and `generic` through transformers."""
