"""The client and upstream wire formats, with one package per API."""
