"""The commands through BULKHEAD_URL, with a token's rights; and those that destroy data."""

import contextlib
import http.server
import json
import os
import pty
import re
import select
import socket
import threading

import pytest
from harness import EXAMPLE, bulkhead, example_spec, host, images, oci, run


@pytest.fixture(scope="module")
def served(make_module_daemon):
    """A daemon with TLS, and the instances "Team Notes" of acme and "theirs" of globex."""
    directory = host.TMP / "remote-tls"
    directory.mkdir()
    cert, key = host.give(directory) / "cert", directory / "key"
    run(["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256",
         "-nodes", "-subj", "/CN=test", "-addext", "subjectAltName=DNS:localhost",
         "-out", cert, "-keyout", key])
    daemon = make_module_daemon(BULKHEAD_TLS_CERT=cert, BULKHEAD_TLS_KEY=key, start=False)
    daemon.spawn().wait_until(lambda: daemon.cli("ps", check=False).returncode == 0, "the socket")
    daemon.cert = cert
    for workspace, name in (("acme", "Team Notes"), ("globex", "theirs")):
        make(daemon, workspace, name)
    daemon.manage, daemon.call = (
        daemon.cli("token", "create", "-w", "acme", "--role", role).stdout.strip()
        for role in ("manage", "call")
    )
    return daemon


def make(daemon, workspace, name, **fields):
    entry = {"name": name, "json_spec": example_spec(**fields)}
    daemon.cli("up", "-w", workspace, "-", input=json.dumps(entry))


def remote(daemon, token, *args, env=None, **options):
    """The socket is named too, and would give the admin's rights if it were used."""
    address = {"BULKHEAD_URL": f"https://localhost:{daemon.port}/", "BULKHEAD_TOKEN": token,
               "SSL_CERT_FILE": daemon.cert}
    return daemon.cli(*args, env={**address, **(env or {})}, **options)


def refusal(*args, **options):
    result = remote(*args, check=False, **options)
    assert (result.returncode, result.stdout) == (1, ""), result
    return result.stderr


def all_commands():
    page = bulkhead("manual").stdout.replace("\\-", "-")
    words = bulkhead("complete", "").stdout.split()
    assert all(word in page for word in words)
    groups = {word: bulkhead("complete", word, "").stdout.split() for word in words
              if bulkhead("help", word).stdout.startswith(f"Usage: bulkhead {word} COMMAND")}
    return {word for word in words if word not in groups} | {
        f"{word} {member}" for word, members in groups.items() for member in members}


def test_a_manage_token_runs_each_command_that_it_may_and_no_other(served, scratch):
    file = scratch / "mcp.json"
    file.write_text(json.dumps({"mcpServers": {"Job": {"command": str(EXAMPLE)}}}))
    # In the order in which they run: a command, its arguments, and a part of what it prints.
    allowed = [
        ("up", [file], "/mcp/acme.job"),
        ("ps", [], "Team Notes"),
        ("top", ["--once"], "Team Notes"),
        ("inspect", ["team-notes"], '"workspace_id": "acme"'),
        ("tools", ["job"], "echo"),
        ("call", ["job", "add", '{"a": 2, "b": 3}'], "5"),
        ("config", ["job"], "Bearer "),
        ("exec", ["job", "echo", "inside"], "inside"),
        ("logs", ["job"], ""),
        ("stop", ["job"], "job"),
        ("start", ["job"], "job"),
        ("restart", ["job"], "job"),
        ("update", ["--check", "job"], "none"),
        ("up", ["-"], "updated"),
        ("history", ["job"], "tools"),
        ("export", [], '"pin": true'),
        ("approve", ["job"], ""),
        ("rollback", ["job"], "job"),
        ("audit", ["job"], "add"),
        ("egress suggest", ["job"], ""),
        ("rm", ["job"], "job"),
        ("workspace ls", [], "acme"),
        ("df", [], "acme"),
        ("cp", [file, "team-notes:/tmp"], ""),
        ("cp", ["team-notes:/tmp/mcp.json", scratch / "back"], ""),
        ("volume ls", [], "spare"),
        ("volume rm", ["spare"], ""),
        ("secret set", ["KEY"], ""),
        ("secret ls", [], "KEY"),
        ("secret rm", ["KEY"], ""),
        ("token create", ["--name", "laptop"], ""),
        ("token ls", [], "laptop"),
        ("token revoke", ["laptop"], ""),
    ]
    refused = {
        "workspace set": ["acme", "--egress", "none"], "workspace rm": ["acme"],
        "image ls": [], "image pull": ["localhost:1/a"], "image rm": ["a"], "image prune": [],
        "image import": [file, "a:1"], "backup": [scratch / "backup"], "restore": [file],
        "doctor": [], "user ls": [], "user add": ["dev"], "user rm": ["dev"],
        "fleet hold": ["c1"],
    }
    without_daemon = {"run", "serve", "complete", "manual", "fleet init"}
    in_the_fleet_lane = {"fleet ls", "fleet job", "fleet move", "fleet recover"}
    assert {name for name, _, _ in allowed} | set(refused) == (
        all_commands() - without_daemon - in_the_fleet_lane)

    make(served, "acme", "brief", volumes=[{"name": "spare", "target": "/data"}])
    served.cli("rm", "brief")
    pinned = json.dumps({"name": "Job", "json_spec": example_spec(tools={"pin": True})})
    for name, args, expected in allowed:
        output = remote(served, served.manage, *name.split(), *args, input=pinned).stdout
        assert expected in output and "globex" not in output, name
    for name, args in refused.items():
        message = refusal(served, served.manage, *name.split(), *args)
        assert re.search("the admin token|for the operator", message), name
    assert (scratch / "back").read_text() == file.read_text()
    for name, path in (("backup", scratch / "backup"), ("restore", file)):
        assert "the admin token" in refusal(served, served.manage, name, "-w", "acme", path)
    assert not (scratch / "backup").exists()
    remote(served, served.token, "backup", "-w", "acme", scratch / "backup")
    assert "no instance 'theirs'" in refusal(served, served.manage, "rm", "theirs")
    assert "theirs" in remote(served, served.token, "ps").stdout
    assert remote(served, served.token, "image", "ls", "--json").returncode == 0


def test_a_call_token_calls_and_does_nothing_else(served):
    for name in ("Team Notes", "team-notes", "acme.team-notes"):
        assert remote(served, served.call, "call", name, "add", '{"a": 1, "b": 1}').stdout == "2\n"
    assert "echo" in remote(served, served.call, "tools", "team-notes").stdout
    for args in (["ps"], ["logs", "team-notes"], ["tools", "theirs"], ["secret", "ls"]):
        assert not re.search("[`']bulkhead ", refusal(served, served.call, *args))


def test_a_large_stream_passes_both_ways(served):
    data = os.urandom(8 << 20)
    result = remote(served, served.manage, "exec", "team-notes", "cat", input=data, text=False)
    assert result.stdout == data


@pytest.mark.parametrize("env, words", [
    ({"SSL_CERT_FILE": None}, "SSL_CERT_FILE"),
    ({"BULKHEAD_URL": "https://127.0.0.1:{port}"}, "127.0.0.1"),
    ({"BULKHEAD_URL": "http://daemon.invalid:{port}"}, "in the clear"),
    ({"BULKHEAD_URL": "localhost:{port}"}, "must be like https://"),
    ({"BULKHEAD_URL": "https://me:hunter2@localhost:{port}"}, "no login"),
    ({"BULKHEAD_TOKEN": None}, "set BULKHEAD_TOKEN"),
    ({"BULKHEAD_TOKEN": "hunter2"}, "unknown or revoked"),
    ({"BULKHEAD_TOKEN": "hunter2\r\nX-More: 1"}, "on one line"),
])
def test_a_bad_address_or_token_is_named_and_the_socket_is_not_tried(served, env, words):
    env = {name: value and value.format(port=served.port) for name, value in env.items()}
    message = refusal(served, served.manage, "ps", env=env)
    assert words in message and "hunter2" not in message and "token create" not in message


@pytest.mark.parametrize("status, words", [(200, "not JSON"), (302, "status 302")])
def test_a_web_page_or_a_redirect_is_no_success(served, status, words):
    seen = []

    class Page(http.server.BaseHTTPRequestHandler):
        def do_DELETE(self):
            seen.append((self.path, self.headers["Authorization"]))
            self.send_response(status)
            self.send_header("Location", "/login")
            self.end_headers()
            self.wfile.write(b"<html>")

    with http.server.HTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"BULKHEAD_URL": f"http://127.0.0.1:{server.server_port}/base"}
        assert words in refusal(served, "abc\n", "token", "revoke", "x", env=env)
        server.shutdown()
    assert seen == [("/base/tokens/x", "Bearer abc")]


def test_a_proxy_is_asked_for_a_tunnel_and_sees_no_token(served):
    seen = []

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_CONNECT(self):
            seen.append(f"{self.path} {self.headers}")
            self.send_response(200)
            self.end_headers()
            with socket.create_connection(("127.0.0.1", served.port)) as daemon:
                other = {daemon: self.connection, self.connection: daemon}
                while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                    other[ready].sendall(data)

    with http.server.HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        env = {"https_proxy": f"http://127.0.0.1:{proxy.server_port}"}
        assert "Team Notes" in remote(served, served.manage, "ps", env=env).stdout
    assert seen[0].startswith(f"localhost:{served.port} ") and served.manage not in seen[0]


def test_a_manage_token_starts_an_image_though_the_store_is_not_its_to_use(served):
    app = oci.Layer(oci.file("server", EXAMPLE.read_bytes(), 0o755))
    image = images.load(served, oci.runnable(app, Entrypoint=["/server"], Cmd=[]))
    entry = json.dumps({"name": "boxed", "json_spec": {"image": image}})
    assert "created" in remote(served, served.manage, "up", "-", input=entry).stdout
    assert "in use" in served.cli("image", "rm", "--dry-run", image, check=False).stderr


def test_a_mistyped_workspace_is_pointed_out(served):
    for args in (["ps"], ["secret", "ls"], ["token", "ls"], ["audit"]):
        hint = served.cli(*args, "-w", "acmee").stderr
        assert "no workspace 'acmee'; did you mean 'acme'?" in hint
        assert served.cli(*args, "-w", "globex").stderr == ""
    assert "did you mean 'acme'?" in served.cli("workspace", "rm", "acem", check=False).stderr
    assert "is new; did you mean 'globex'?" in served.cli("token", "create", "-w", "globx").stderr
    assert served.cli("token", "create", "-w", "initech").stderr == ""

    hint = remote(served, served.manage, "ps", "-w", "globez").stderr
    assert "is for workspace 'acme'" in hint and "globex" not in hint


@contextlib.contextmanager
def typing(answer):
    ours, theirs = pty.openpty()
    try:
        os.write(ours, answer.encode())
        yield theirs
    finally:
        os.close(ours)
        os.close(theirs)


def store_secret(daemon):
    daemon.cli("secret", "set", "-w", "doomed", "KEY", input="value")


def store_token(daemon):
    daemon.cli("token", "create", "-w", "acme", "--name", "doomed")


def store_image(daemon):
    images.load(daemon, oci.runnable(), "example.com/doomed:1")


@pytest.mark.parametrize("prepare, command, listing, what", [
    (lambda daemon: make(daemon, "doomed", "gone"), "rm gone", "ps", "instance gone of workspace"),
    (store_secret, "secret rm -w doomed KEY", "secret ls", "secret KEY of workspace doomed"),
    (store_secret, "workspace rm doomed", "workspace ls", "0 instances, 1 secret, 0 tokens"),
    (store_token, "token revoke doomed", "token ls -w acme", "(doomed) of workspace acme"),
    (store_image, "image rm example.com/doomed:1", "image ls", "example.com/doomed:1"),
    (store_image, "image prune", "image ls", "example.com/doomed:1"),
], ids=lambda value: value if isinstance(value, str) else "")
def test_what_destroys_data_can_be_tried_and_asks_only_if_told_to(
        served, prepare, command, listing, what):
    def attempt(*args, **options):
        result = served.cli(*command.split(), *args, check=False, **options)
        kept = "doomed" in served.cli(*listing.split()).stdout
        assert what in result.stderr + result.stdout
        return result.returncode, kept

    confirm = {"BULKHEAD_CONFIRM": "1"}
    prepare(served)
    assert attempt("--dry-run") == (0, True)
    assert attempt(env=confirm) == (1, True)
    with typing("\n") as terminal:
        assert attempt(env=confirm, stdin=terminal) == (1, True)
    with typing("y\n") as terminal:
        assert attempt(env=confirm, stdin=terminal) == (0, False)
    prepare(served)
    assert attempt("--yes", env=confirm) == (0, False)
    prepare(served)
    with typing("n\n") as terminal:
        assert attempt(stdin=terminal) == (0, False)


def test_a_dry_run_tells_whose_a_token_is_and_never_quotes_it(served):
    made = json.loads(served.cli("token", "create", "-w", "globex", "--json").stdout)
    told = served.cli("token", "revoke", "--dry-run", made["token"]).stderr
    assert told == f"Would delete token {made['id']} of workspace globex\n"
    told = refusal(served, served.manage, "token", "revoke", "--dry-run", made["token"])
    assert "no token has" in told and made["token"] not in told


def test_a_newer_command_asks_on_a_terminal(served):
    token = served.cli("token", "create", "-w", "acme", "--user", "leaver").stdout

    def attempt(*args, **options):
        status = served.cli("user", "rm", "leaver", *args, check=False, **options).returncode
        return status, "revoked" not in refusal(served, token, "ps")

    assert attempt("--dry-run") == (0, True)
    with typing("n\n") as terminal:
        assert attempt(stdin=terminal) == (1, True)
    assert attempt() == (0, False)
