"""The fast path on a CUDA device: Triton kernels, and what runs them.

Weights, the KV cache and the operands of every product are bfloat16; weights of another type are rounded to it. Q8_0,
Q4_0, Q4_K and Q6_K are kept as planes of codes and scales, and each tile is expanded and rounded just before its
product. Sums, the residual stream and logits are float32.

A step runs as follows:

1. The batch is packed into one pinned buffer and copied to the device.
2. The smallest CUDA graph that holds its rows is replayed.
3. Meanwhile the host works out each row's bias, penalties and mask, which one kernel applies.
4. One kernel samples from every row, with the CPU's noise. Requests with processors or logprobs are sampled on the
   host.
5. The host waits once, and follows the samples down each tree. A step that only reads prompts skips the wait.

Equal bits rest on two things that only a GPU can confirm, and `pytest tests/gpu -m gpu` checks both: a tensor core's
result does not depend on the instruction's width, and a product with zero leaves a sum as it was.

Tile sizes come from arithmetic and the compiler's reports, not from timing.
"""
