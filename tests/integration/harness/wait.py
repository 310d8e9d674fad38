"""Waiting for a condition, so that no test depends on how fast the machine is."""

import os
import time

TIMEOUT = float(os.environ.get("BULKHEAD_TEST_TIMEOUT", "60"))


def wait_for(condition, what=None, timeout=TIMEOUT):
    """Calls condition() until it gives something true, and returns that."""
    deadline = time.monotonic() + timeout
    pause = 0.01
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout:g} s for {what or condition.__qualname__}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
    return value
