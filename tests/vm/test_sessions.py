"""Abandoned sessions never push an instance into its memory limit."""

import os
import time

import pytest

from harness import NODE_MODULES, PREFIX, example_spec, node_server_spec

MIB = 1 << 20


def memory(cgroup, name):
    path = cgroup / f"memory.{name}"
    return path.read_text().strip() if path.exists() else None


def come_and_go(instance, limit, clients, use):
    """Clients connect in turn, use the server and leave without DELETE; then the first returns."""
    started = time.monotonic()
    first = instance.connect()
    use(first)
    for number in range(2, clients + 1):
        use(instance.connect())
        print(f"client {number} after {time.monotonic() - started:.0f} s")
    use(first)

    [cgroup] = [
        group
        for group in instance.daemon.process.cgroup.children()
        if (group / "cgroup.procs").read_text() and memory(group, "max") == str(limit * MIB)
    ]
    print(f"peak {int(memory(cgroup, 'peak')) // MIB} of {limit} MiB")
    assert "oom_kill 0" in memory(cgroup, "events").splitlines()
    assert "to make room" in instance.daemon.cli("logs", instance.id).stdout
    assert instance.get()["restarts"] == 0


def test_processes_that_together_would_pass_the_limit(make_daemon):
    # dd keeps its buffer for as long as it cannot write the rest of it.
    script = 'exec 3<&0; dd bs=16M </dev/zero | { head -c 1 >/dev/null; exec "$0" 4<&0 <&3; }'
    server = example_spec()["command"]
    spec = example_spec(
        command="/bin/sh",
        args=["-c", script, server],
        mounts=[{"source": server, "target": server}],
        resources={"memory_limit": "64m"},
    )
    daemon = make_daemon(BULKHEAD_LIMITS="enforce", BULKHEAD_HOST_MOUNTS=PREFIX, WARM_POOL_SIZE=0)
    come_and_go(daemon.create(spec), 64, 7, lambda client: client.text("echo", {"message": "hi"}))


@pytest.mark.timeout(3600)
@pytest.mark.skipif(
    not os.environ.get("BULKHEAD_TEST_LONG"),
    reason="each start takes many seconds under emulation; set BULKHEAD_TEST_LONG=1",
)
def test_a_hundred_clients_of_server_filesystem(make_daemon):
    daemon = make_daemon(
        BULKHEAD_LIMITS="enforce",
        BULKHEAD_HOST_MOUNTS=NODE_MODULES,
        STARTUP_TIMEOUT="10m",
        WARM_POOL_SIZE=0,
    )
    spec = node_server_spec("server-filesystem", "/tmp")
    note = {"path": "/tmp/note", "content": "hi"}
    come_and_go(daemon.create(spec), 512, 100, lambda client: client.text("write_file", note))
