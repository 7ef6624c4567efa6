"""OpenAI's /v1/responses, without its server-side state."""
