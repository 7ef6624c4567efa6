"""Plug-ins that run the drafter inside transformers, vLLM and SGLang. See docs/guide/engines.md."""
