"""The Messages API as the gateway sends it to an upstream."""
