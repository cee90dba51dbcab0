"""The Responses API as the gateway serves it to clients."""
