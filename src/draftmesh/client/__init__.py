"""A client for any OpenAI-compatible server, and the load that `bench` and the benchmarks send through it."""
