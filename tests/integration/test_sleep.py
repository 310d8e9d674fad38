"""An idle instance gives up its processes and its slot, and keeps everything else."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import example_spec, host, shell_spec, wait_for
from harness.client import McpError


def wait_asleep(instance):
    wait_for(lambda: (now := instance.get())["state"] == "sleeping" and "sandbox" not in now,
             "sleep")


def launches(daemon):
    return len(re.findall("running after", daemon.log()))


def test_it_keeps_its_files_and_sessions(daemon):
    instance = daemon.create(shell_spec(idle_timeout="300ms"))
    instance.sh("echo kept > ~/file")
    session = instance.mcp.session_id
    wait_asleep(instance)
    assert instance.status() == "running"
    assert instance.sh("cat ~/file").stdout == "kept\n"
    assert instance.mcp.session_id == session


def test_handshakes_lists_and_health_do_not_wake_it(make_daemon):
    daemon = make_daemon(MCP_IDLE_TIMEOUT="200ms")
    instance, sleepless = daemon.create(), daemon.create(shell_spec(idle_timeout="0"))
    wait_asleep(instance)
    assert daemon.pids(host.EXAMPLE.name) == []

    for renew in (lambda: None, daemon.reload, daemon.restart):
        renew()
        client = instance.connect()
        assert "echo" in client.tools() and client.request("ping") == {}
        assert daemon.api.get(f"/instances/{instance.id}/health", expect=200).json["healthy"]
        assert instance.get()["state"] == "sleeping"
    assert client.text("echo", {"message": "awake"}) == "awake"
    assert sleepless.wait_status("running")["state"] == "running"


def test_fifty_calls_together_cause_one_launch(daemon):
    instance = daemon.create(example_spec(idle_timeout="2s"))
    client = instance.connect()
    wait_asleep(instance)

    before = launches(daemon)
    with ThreadPoolExecutor(50) as pool:
        answers = list(pool.map(lambda n: client.text("echo", {"message": str(n)}), range(50)))
    assert answers == [str(n) for n in range(50)]
    assert launches(daemon) == before + 1


def test_a_call_in_flight_keeps_it_awake_and_an_open_stream_does_not(daemon):
    instance = daemon.create(shell_spec(idle_timeout="500ms"))
    with daemon.api.open("GET", instance.path, headers=instance.mcp.headers()) as stream:
        assert stream.status == 200
        assert instance.sh("sleep 2; echo finished").stdout == "finished\n"
        wait_asleep(instance)


def test_it_gives_up_its_slot_and_needs_one_to_wake(make_daemon):
    daemon = make_daemon(MAX_CONTAINERS=1)
    sleeper = daemon.create(example_spec(idle_timeout="100ms"))
    wait_asleep(sleeper)
    other = daemon.create()
    with pytest.raises(McpError, match="MAX_CONTAINERS"):
        sleeper.mcp.text("echo", {"message": "no room"})
    other.delete()
    assert sleeper.mcp.text("echo", {"message": "room"}) == "room"
