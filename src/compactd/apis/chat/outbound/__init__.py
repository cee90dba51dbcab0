"""The Chat Completions API as the gateway sends it to an upstream."""
