"""How model families write their reasoning and their tool calls."""
