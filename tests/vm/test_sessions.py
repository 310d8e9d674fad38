"""Abandoned sessions never push an instance into its memory limit."""

import os

from harness import NODE_MODULES, node_server_spec

# Node takes seconds to start under emulation. A dozen of its processes already pass the limit.
CLIENTS = 100 if os.environ.get("BULKHEAD_TEST_LONG") else 12


def test_clients_that_never_say_goodbye(make_daemon):
    daemon = make_daemon(BULKHEAD_LIMITS="enforce", BULKHEAD_HOST_MOUNTS=NODE_MODULES)
    instance = daemon.create(node_server_spec("server-filesystem", "/tmp"))
    first = instance.connect()
    first.text("write_file", {"path": "/tmp/note", "content": "kept"})

    for _ in range(CLIENTS - 1):
        assert instance.connect().text("read_text_file", {"path": "/tmp/note"}) == "kept"

    assert first.text("read_text_file", {"path": "/tmp/note"}) == "kept"
    assert instance.get()["restarts"] == 0
    log = daemon.cli("logs", instance.id).stdout
    assert "to make room" in log and "killed" not in log
