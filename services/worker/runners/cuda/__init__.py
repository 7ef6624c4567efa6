"""The fast path on a CUDA device: Triton kernels, and what runs them."""
