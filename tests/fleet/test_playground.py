"""What scripts/fleet runs, once it has prepared the machine."""

import os
import sys

from harness import Process, host
from harness.wait import TIMEOUT

SCRIPT = """
set -e
bulkhead call hello add '{"a": 40, "b": 2}'
power off b
BULKHEAD_SOCKET=$SOCKET_B bulkhead ps || echo off
power on b
BULKHEAD_SOCKET=$SOCKET_B bulkhead fleet ls >/dev/null && echo on
power log b | grep -c 'this is host b'
power off postgres
power off postgres
bulkhead fleet ls || echo off
power on postgres
power off toaster || echo refused
exit 7
"""


def test_a_command_runs_among_the_hosts_and_switches_them():
    env = {name: value for name, value in os.environ.items() if name.startswith("BULKHEAD_")}
    env.update(PATH=os.environ["PATH"], PYTHONPATH=host.SOURCE / "tests/integration",
               PYTHONDONTWRITEBYTECODE=1)
    argv = [sys.executable, host.SOURCE / "tests/fleet/playground.py", "sh", "-c", SCRIPT]
    playground = Process(argv, env, root=True)

    assert playground.wait(TIMEOUT * 2) == 7, playground.stderr()
    assert playground.stdout().split() == ["42", "off", "on", "2", "off", "refused"]
    assert "power: choose one of: off postgres" in playground.stderr()
