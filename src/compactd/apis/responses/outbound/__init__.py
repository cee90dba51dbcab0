"""The Responses API as the gateway sends it to an upstream."""
