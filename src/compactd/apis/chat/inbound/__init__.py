"""The Chat Completions API as the gateway serves it to clients."""
