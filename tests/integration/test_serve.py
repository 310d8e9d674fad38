"""How `bulkhead serve` starts, and what it says when it cannot."""

import contextlib
import socket
import stat
import subprocess
from pathlib import Path

from harness import BULKHEAD, Api, free_port, give, host, run, user, wait_for


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def one_message(daemon):
    message = daemon.refusal()
    assert message.count("bulkhead: ") == 1
    assert not Path(daemon.socket).exists()
    wait_for(lambda: not daemon.pids(), "every process to end")
    return message


def test_flags_win_over_variables_and_secrets_leave_the_command_line(make_daemon):
    port, token = free_port(), "t0ken" * 8
    flags = ["--listen", f"127.0.0.1:{port}", "--admin-token", token]
    daemon = make_daemon(args=flags, start=False)
    daemon.api = Api(port, token)
    daemon.start().api.get("/instances", expect=200)
    assert token not in Path(f"/proc/{daemon.pid}/cmdline").read_text()


def test_state_is_private_under_any_umask(make_daemon):
    daemon = make_daemon(start=False, BULKHEAD_SINGLE_USER="true").start(umask=0)
    assert (mode(daemon.state), mode(daemon.socket)) == (0o700, 0o660)
    assert [path.name for path in daemon.state.iterdir() if mode(path) & 0o077] == []
    daemon.stop()
    assert not Path(daemon.socket).exists()

    daemon.state.chmod(0o755)
    assert f"chmod 0700 {daemon.state}" in one_message(daemon)


def test_a_second_daemon_is_refused_and_the_first_goes_on(make_daemon):
    first = make_daemon()
    instance = first.create()
    same_state = make_daemon(start=False, BULKHEAD_STATE_DIR=first.state)
    assert f"another daemon is already using {first.state}" in one_message(same_state)
    same_socket = make_daemon(start=False, BULKHEAD_SOCKET=first.socket)
    assert "another daemon has the socket" in same_socket.refusal()
    assert first.cli("call", instance.id, "add", '{"a": 1, "b": 1}').stdout == "2\n"


def test_what_was_acknowledged_survives_a_kill(daemon):
    instance = daemon.create()
    daemon.kill()
    daemon.start()
    assert daemon.cli("call", instance.id, "add", '{"a": 1, "b": 1}').stdout == "2\n"


def test_commands_find_a_daemon_with_default_and_long_paths(make_daemon, scratch):
    home = scratch / ("long" * 30)
    home.mkdir()
    daemon = make_daemon(start=False, HOME=give(home))
    del daemon.env["BULKHEAD_STATE_DIR"], daemon.env["BULKHEAD_SOCKET"]
    daemon.start().create(id="found")
    assert (home / ".local/state/bulkhead/bulkhead.sock").is_socket()
    env = {"HOME": home, "LOG_LEVEL": "meant for another program"}
    assert run([BULKHEAD, "ps", "-q"], env=env).stdout == "found\n"


def test_root_becomes_the_named_account(make_daemon):
    daemon = make_daemon(root=True, args=["--user", user().pw_name])
    assert daemon.create().mcp.text("add", {"a": 1, "b": 1}) == "2"
    assert daemon.state.stat().st_uid == user().pw_uid
    for pid in daemon.pids():
        ids = [line.split()[1:] for line in Path(f"/proc/{pid}/status").read_text().splitlines()
               if line.startswith(("Uid:", "Gid:", "Groups:"))]
        assert "0" not in sum(ids, [])

    stranger = make_daemon(root=True, args=["--user", "no-such-account"], start=False)
    assert "useradd" in one_message(stranger)


def test_a_directory_that_root_made_gets_the_fix(make_daemon):
    daemon = make_daemon(root=True, args=["--user", user().pw_name], start=False)
    daemon.state.mkdir(0o700)
    assert f"chown {user().pw_uid} {daemon.state}" in one_message(daemon)
    give(daemon.state)
    daemon.start()


def test_root_uses_the_systems_directories_where_every_command_looks(make_daemon):
    daemon = make_daemon(root=True, args=["--user", user().pw_name], start=False)
    del daemon.env["BULKHEAD_STATE_DIR"], daemon.env["BULKHEAD_SOCKET"]
    with contextlib.ExitStack() as undo:
        for path in ("/var/lib", "/run"):
            empty = daemon.directory / Path(path).name
            empty.mkdir()
            host.bind(empty, path)
            undo.callback(subprocess.run, ["umount", "--lazy", path], check=True)

        daemon.start().create(id="found")
        assert (mode("/var/lib/bulkhead"), mode("/run/bulkhead")) == (0o700, 0o750)
        for root in (True, False):
            assert run([BULKHEAD, "ps", "-q"], root=root).stdout == "found\n"
        stranger = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", BULKHEAD, "ps"]
        assert "join the daemon's group" in run(stranger, root=True, check=False).stderr
        daemon.stop()


def test_a_setting_that_does_not_parse_is_named(make_daemon):
    daemon = make_daemon(start=False, STARTUP_TIMEOUT="soon")
    assert "STARTUP_TIMEOUT" in one_message(daemon)
    assert not daemon.state.exists()


def test_a_port_in_use(make_daemon):
    daemon = make_daemon(start=False)
    with socket.create_server(("127.0.0.1", daemon.port)):
        message = one_message(daemon)
    assert f"port {daemon.port}" in message and "SERVER_PORT" in message
    daemon.start()


def test_no_subordinate_ids(make_daemon, scratch):
    daemon = make_daemon(start=False)
    (scratch / "empty").touch()
    subprocess.run(["mount", "--bind", scratch / "empty", "/etc/subuid"], check=True)
    try:
        message = one_message(daemon)
    finally:
        subprocess.run(["umount", "/etc/subuid"], check=True)
    assert "/etc/subuid" in message and "usermod" in message
    daemon.start()


def test_user_namespaces_switched_off(make_daemon):
    """The limit is per user namespace, so the test sets it in one of its own."""
    script = 'echo "$0" >/proc/sys/user/max_user_namespaces && exec "$@"'
    ids = [f"--map-user={user().pw_uid}", f"--map-group={user().pw_gid}"]

    def limited_to(count):
        wrapper = ["unshare", *ids, "--keep-caps", "sh", "-c", script, count,
                   "setpriv", "--inh-caps=-all", "--ambient-caps=-all"]
        return make_daemon(start=False, wrapper=wrapper, BULKHEAD_SINGLE_USER="true")

    assert "user.max_user_namespaces" in one_message(limited_to(0))
    assert limited_to(100).start().create().mcp.text("add", {"a": 1, "b": 1}) == "2"
