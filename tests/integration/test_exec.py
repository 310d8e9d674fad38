"""`bulkhead exec`, and the route behind it."""

import contextlib
import json
import signal
import socket
import struct
import subprocess
from pathlib import Path

import pytest
from harness import BULKHEAD, TIMEOUT, Process, example_spec, peers, wait_for


@pytest.fixture(scope="module")
def shared(module_daemon):
    module_daemon.create(example_spec(environment={"COLOUR": "green"}), id="box")
    return module_daemon


def start(daemon, *argv, **options):
    return Process([BULKHEAD, "exec", *argv], {"BULKHEAD_SOCKET": daemon.socket}, **options)


def running(daemon, name):
    def called(pid):
        try:
            return Path(f"/proc/{pid}/comm").read_text().strip()
        except OSError:
            return None

    return [pid for pid in daemon.pids() if called(pid) == name]


def upgrade(daemon, argv, token=None, id="box", local=False):
    """Returns the status and the connection."""
    body = json.dumps({"argv": argv})
    connection = socket.socket(socket.AF_UNIX if local else socket.AF_INET)
    connection.settimeout(TIMEOUT)
    connection.connect(str(daemon.socket) if local else ("127.0.0.1", daemon.port))
    connection.sendall((
        f"POST /instances/{id}/exec HTTP/1.1\r\nHost: 127.0.0.1:{daemon.port}\r\n"
        f"Authorization: Bearer {token or daemon.token}\r\nContent-Type: application/json\r\n"
        f"Connection: Upgrade\r\nUpgrade: bulkhead-stdio-1\r\nContent-Length: {len(body)}\r\n\r\n"
        f"{body}"
    ).encode())
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        byte = connection.recv(1)
        assert byte, "the daemon closed the connection"
        head += byte
    return int(head.split()[1]), connection


def test_streams_status_and_environment(shared):
    script = "echo $COLOUR; cat; echo trouble >&2; exit 5"
    result = shared.cli("exec", "box", "--", "sh", "-c", script, input="in\n", check=False)
    assert (result.returncode, result.stdout, result.stderr) == (5, "green\nin\n", "trouble\n")
    assert shared.cli("exec", "box", "sh", "-c", "kill -9 $$", check=False).returncode == 137

    missing = shared.cli("exec", "box", "no-such-program", check=False)
    assert missing.returncode == 127 and "no-such-program" in missing.stderr


def test_bulk_data_passes_both_ways_at_once(shared):
    data = bytes(range(256)) * 65536
    assert shared.cli("exec", "box", "cat", input=data, text=False).stdout == data
    assert shared.cli("exec", "box", "head", "-c1", input=data, text=False).stdout == b"\0"


def test_a_client_that_leaves_takes_its_process_along_even_with_stdin_full(shared):
    with open("/dev/zero") as zeros:
        client = start(shared, "box", "sleep", "1000", stdin=zeros)
    wait_for(lambda: running(shared, "sleep"), "the command")
    client.stop(signal.SIGKILL)
    wait_for(lambda: not running(shared, "sleep"), "the command to be killed")


def fill_stdin(connection):
    connection.settimeout(0.3)
    with pytest.raises(TimeoutError):
        for _ in range(10000):
            connection.sendall(b"\0\0\x80\0" + bytes(0x8000))


def test_a_full_stdin_lets_the_manager_rest_and_hides_no_reset(shared):
    [manager] = shared.pids("manager")
    with upgrade(shared, ["sleep", "1000"])[1] as connection:
        fill_stdin(connection)
        wait_for(lambda: peers.stat(manager)[0] == "S", "the manager to wait for an event")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    wait_for(lambda: not running(shared, "sleep"), "the command to be killed")


@pytest.mark.parametrize("unread_kib", [100, 600])
def test_a_client_that_leaves_with_both_ways_full_takes_its_process_along(shared, unread_kib):
    """The sizes leave the last of the output with the client, or short of the front."""
    script = f"head -c {unread_kib}k /dev/zero; exec sleep 1000"
    with upgrade(shared, ["sh", "-c", script], local=True)[1] as connection:
        wait_for(lambda: running(shared, "sleep"), "the output to be taken")
        fill_stdin(connection)
    wait_for(lambda: not running(shared, "sleep"), "the command to be killed")


def test_a_client_that_does_not_read_stalls_only_its_own_process(shared):
    client = start(shared, "box", "yes", stdout=subprocess.PIPE)
    [pid] = wait_for(lambda: running(shared, "yes"), "the command")

    def written():
        shared.cli("call", "box", "add", '{"a": 1, "b": 1}')
        return int(Path(f"/proc/{pid}/io").read_text().split()[3])

    assert 0 < wait_for(lambda: (count := written()) == written() and count, "a stall") < 8 << 20
    client.popen.stdout.close()


def test_the_client_learns_why_its_sandbox_went(shared):
    instance = shared.create()
    client = start(shared, instance.id, "sh", "-c", "echo here; exec sleep 1000")
    client.wait_output("here")
    instance.delete()
    assert client.wait() == 1
    assert "being stopped" in client.stderr()


def test_bad_requests_and_frames(shared):
    shared.api.post("/instances/box/exec", {"argv": ["true"]}, expect=426)
    shared.api.post("/instances/box/exec", {"argv": "true"}, expect=400)
    shared.api.post("/instances/box/attach", headers={"Upgrade": "bulkhead-stdio-1"}, expect=400)

    good, too_long, not_stdin = b"\0\0\0\1x", b"\0\xff\xff\xff", b"\3\0\0\0"
    for frame, answer in [(good, b"\1\0\0\1x"), (too_long, b"\4"), (not_stdin, b"\4")]:
        status, connection = upgrade(shared, ["cat"])
        with connection:
            connection.sendall(frame)
            assert (status, connection.recv(len(answer), socket.MSG_WAITALL)) == (101, answer)


def test_revoking_a_token_ends_its_commands(shared):
    made = shared.api.post("/tokens", {"workspace_id": "default", "role": "manage"}).json
    status, connection = upgrade(shared, ["sleep", "1000"], made["token"])
    with connection:
        assert status == 101
        shared.cli("token", "revoke", made["id"])
        assert connection.recv(1) == b""
    wait_for(lambda: not running(shared, "sleep"), "the command to be killed")


def test_a_tenants_connections_are_bounded_and_keep_nobody_else_out(shared):
    shared.create(id="crowded", workspace="crowd")
    token = shared.cli("token", "create", "-w", "crowd", "--role", "manage").stdout.strip()

    with contextlib.ExitStack() as stack:
        def connect():
            status, connection = upgrade(shared, ["true"], token, "crowded")
            return status, stack.enter_context(connection)

        held = [connect() for _ in range(64)]
        assert {status for status, _ in held} == {101}
        assert connect()[0] == 429
        shared.cli("exec", "crowded", "true")

        held[0][1].close()
        wait_for(lambda: connect()[0] == 101, "a free place")


def test_a_client_that_stays_does_not_hold_up_the_removal_of_its_workspace(shared):
    shared.create(id="doomed", workspace="doomed")
    status, connection = upgrade(shared, ["cat"], id="doomed")
    with connection:
        assert status == 101
        shared.cli("workspace", "rm", "doomed")
        assert connection.recv(1) == b"\4"
        shared.create(id="doomed", workspace="doomed")
