"""The OpenAI API: validation, chat templates, tokenizing, stop strings and routing."""
