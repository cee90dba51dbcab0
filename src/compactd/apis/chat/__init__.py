"""The OpenAI Chat Completions API, and its translation to and from Messages."""
