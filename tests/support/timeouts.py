"""Shortens intervals and timeouts that have no configuration option, to keep tests fast."""

import sys

PING_SECONDS = 0.3
LEASE_SECONDS = 2


def _find_modules_with_constant(name):
    """Return the imported compactd modules that define or import the constant `name`."""
    modules = [module for path, module in list(sys.modules.items()) if path.startswith("compactd.")]
    matching_modules = [module for module in modules if name in vars(module)]
    assert matching_modules, f"No imported compactd module defines {name}"
    return matching_modules


def shorten_ping_interval():
    """Set the ping interval of idle streams to `PING_SECONDS`."""
    for module in _find_modules_with_constant("_PING_INTERVAL_SECONDS"):
        module._PING_INTERVAL_SECONDS = PING_SECONDS


def shorten_lease_duration(seconds=LEASE_SECONDS):
    """Set the summary lease duration to `seconds`, in the gateway and in sessions."""
    for module in _find_modules_with_constant("LEASE_SECONDS"):
        module.LEASE_SECONDS = seconds
