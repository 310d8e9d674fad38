"""Abandoned sessions never push an instance into its memory limit."""

import os

import pytest

from harness import NODE_MODULES, node_server_spec
from harness.bridge import puppet_spec


def come_and_go(instance, clients, use):
    first = instance.connect()
    use(first)
    for _ in range(clients - 1):
        use(instance.connect())
    use(first)

    log = instance.daemon.cli("logs", instance.id).stdout
    assert "to make room" in log and "killed" not in log
    assert instance.get()["restarts"] == 0


def test_processes_that_together_would_pass_the_limit(make_daemon):
    daemon = make_daemon(BULKHEAD_LIMITS="enforce")
    instance = daemon.create(puppet_spec("legacy", "fat", resources={"memory_limit": "160m"}))
    come_and_go(instance, 5, lambda client: client.text("echo"))


@pytest.mark.timeout(3600)
@pytest.mark.skipif(
    not os.environ.get("BULKHEAD_TEST_LONG"),
    reason="each start takes many seconds under emulation; set BULKHEAD_TEST_LONG=1",
)
def test_a_hundred_clients_of_server_filesystem(make_daemon):
    daemon = make_daemon(
        BULKHEAD_LIMITS="enforce", BULKHEAD_HOST_MOUNTS=NODE_MODULES, STARTUP_TIMEOUT="10m"
    )
    instance = daemon.create(node_server_spec("server-filesystem", "/tmp"))
    come_and_go(
        instance, 100, lambda client: client.text("write_file", {"path": "/tmp/a", "content": "b"})
    )
