"""The Messages API as the gateway serves it to clients."""
