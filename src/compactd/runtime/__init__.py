"""The settings, keys, flow drivers and I/O that the gateway, the CLI and the library share."""
