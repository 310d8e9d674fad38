"""`bulkhead run`: one server with no daemon, and what it says to bad input."""

import json
import pwd
import signal
import socket
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from harness import BULKHEAD, EXAMPLE, TIMEOUT, Api, McpClient, Process
from harness import bulkhead, cgroups, free_port, give, oci, require_tool, user, wait_for
from harness.mirrors import PythonIndex
from harness.outside import PUBLIC


class Runs:
    """Starts `run` with a data directory of its own, and checks that each cleans up."""

    def __init__(self, scratch):
        self.data = scratch / "data"
        self.env = {"BULKHEAD_DATA_DIR": self.data}

    def start(self, *args, env=None, **options):
        return Process([BULKHEAD, "run", *args], {**self.env, **(env or {})}, **options)

    def serve(self, *args, **options):
        process = self.start("--json", *args, **options)
        told = json.loads(process.wait_output(r'\{"url".*\n').group())
        url = urlsplit(told["url"])
        process.api, process.path = Api(url.port, told["token"]), url.path
        return process

    def stdio(self, *args, env=None, **options):
        return bulkhead("run", "--stdio", *args, env={**self.env, **(env or {})}, **options)

    def assert_clean(self, process):
        wait_for(lambda: not process.cgroup.pids(), "every process to end")
        assert list(self.data.glob("runs/*")) == []

    def refusal(self, *args, status=1, **options):
        process = self.start(*args, **options)
        assert process.wait() == status
        self.assert_clean(process)
        assert process.stdout() == ""
        assert process.stderr().count("bulkhead: ") == 1
        assert process.stderr().startswith("bulkhead: ")
        return process.stderr()


@pytest.fixture
def runs(scratch):
    return Runs(scratch)


def test_it_prints_a_result_the_url_and_a_configuration_that_works(runs):
    process = runs.start("--call", 'add {"a": 2, "b": 3}', "--", EXAMPLE)
    process.wait_output("Serving")
    assert process.stdout().startswith('Result of add {"a": 2, "b": 3}: 5\n')

    entry = json.loads(process.stdout().split("configuration:")[1])["mcpServers"]["hello-mcp"]
    assert entry["url"] == "http://127.0.0.1:8000/mcp/hello-mcp/mcp"
    api = Api(8000, entry["headers"]["Authorization"].removeprefix("Bearer "))
    assert McpClient(api, "/mcp/hello-mcp/mcp").text("echo", {"message": "hi"}) == "hi"
    assert api.get("/instances").status in (403, 404), "the token may only call"
    assert api.with_token(None).post("/mcp/hello-mcp/mcp", {}).status == 401

    assert process.stop(signal.SIGINT) == 0
    runs.assert_clean(process)


def test_several_run_at_once_and_take_free_ports(runs):
    both = [runs.serve(EXAMPLE), runs.serve(EXAMPLE)]
    assert both[0].api.port != both[1].api.port
    assert both[0].stop() == 0
    assert McpClient(both[1].api, both[1].path).text("add", {"a": 1, "b": 1}) == "2"


def test_nothing_outlives_a_killed_run(runs):
    process = runs.serve(EXAMPLE)
    process.stop(signal.SIGKILL)
    runs.assert_clean(process)


def test_the_next_run_removes_what_a_power_failure_left(runs):
    process = runs.serve(EXAMPLE)
    (process.cgroup.path / "cgroup.kill").write_text("1")
    wait_for(lambda: not process.cgroup.pids(), "every process to end")
    assert len(list(runs.data.glob("runs/*"))) == 1

    runs.stdio("cat")
    runs.assert_clean(process)


def test_stdio_passes_every_byte_stderr_and_the_exit_status(runs):
    data = bytes(range(256)) * 32768
    script = "cat; echo last words >&2; exit 7"
    result = runs.stdio("sh", "-c", script, input=data, text=False, check=False)
    assert (result.returncode, result.stdout == data) == (7, True)
    assert b"last words" in result.stderr


def test_stdio_reports_a_server_that_exits_at_once(runs):
    result = runs.stdio("sh", "-c", "echo usage; echo no key >&2; exit 3", check=False)
    assert (result.returncode, result.stdout) == (3, "usage\n")
    assert result.stderr.count("no key") == 1


def test_it_joins_no_fleet(runs):
    env = {"BULKHEAD_FLEET_DATABASE_URL": "postgres://localhost:1/none"}
    assert runs.stdio("--", "cat", input="alone\n", env=env).stdout == "alone\n"


def test_the_server_gets_only_the_variables_that_are_named(runs):
    env = {"PASSED": "yes", "PRIVATE": "no", "LOG_LEVEL": "chatty", "DATABASE_URL": "sqlite://x"}
    args = ["-e", "PASSED", "-e", "DATABASE_URL", "--env", "SET=a=b", "sh", "-c", "env; cat"]
    seen = runs.stdio(*args, env=env).stdout.splitlines()
    assert {"PASSED=yes", "DATABASE_URL=sqlite://x", "SET=a=b"} <= set(seen)
    assert not [line for line in seen if line.startswith(("PRIVATE", "LOG_LEVEL", "BULKHEAD"))]


def test_a_mounted_working_directory_is_kept_and_read_only_by_default(runs, scratch):
    (scratch / "script.sh").write_text("cat; touch made && echo wrote || echo refused")
    assert runs.stdio("--mount", ".", "sh", "script.sh", cwd=scratch).stdout == "refused\n"
    assert runs.stdio("--mount", ".:rw", "sh", "script.sh", cwd=scratch).stdout == "wrote\n"
    assert (scratch / "made").stat().st_uid == user().pw_uid


def test_a_volume_outlives_the_run(runs):
    args = ["--volume", "notes:/data", "sh", "-c", "cat >>/data/file; cat /data/file"]
    runs.stdio(*args, input="one\n")
    assert runs.stdio(*args, input="two\n").stdout == "one\ntwo\n"


def test_an_imported_image_runs_with_no_daemon(runs, scratch):
    (scratch / "image.tar").write_bytes(oci.layout_tar(only=oci.runnable()))
    bulkhead("image", "import", scratch / "image.tar", "test/hello:1", env=runs.env)

    process = runs.serve("--image", "test/hello:1", "--deny-tool", "echo")
    assert process.path == "/mcp/hello/mcp"
    assert McpClient(process.api, process.path).tools() == ["add", "whoami"]
    args = ["--image", "test/hello:1", "--entrypoint", "sh", "--", "-c", "echo $0", "word"]
    assert runs.stdio(*args).stdout == "word\n"


def test_a_package_stays_at_its_version_until_update(runs, outside):
    index = PythonIndex()
    port = outside.serve(PUBLIC, index, name="pypi.test").port
    env = {"BULKHEAD_PYPI_INDEX": f"http://pypi.test:{port}/simple"}
    require_tool("uvx")

    def publish(version):
        files = {"tell.py": f"import sys\ndef main(): print('{version}'); sys.stdin.read()"}
        index.publish("tell", version, files, {"tell": "tell:main"})

    publish("1.0.0")
    index.open.clear()
    first = runs.start("--stdio", "uvx", "tell", env=env)
    try:
        first.wait_output("Installing tell")
    finally:
        index.open.set()
    assert (first.wait(TIMEOUT * 2), first.stdout()) == (0, "1.0.0\n")

    publish("1.1.0")
    assert runs.stdio("uvx", "tell", env=env).stdout == "1.0.0\n"
    assert runs.stdio("--update", "uvx", "tell", env=env).stdout == "1.1.0\n"


def test_a_host_port_is_reached_only_when_granted(runs):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        dial = ["bash", "-c", f"exec 3<>/dev/tcp/localhost/{port} && echo hello >&3"]
        assert runs.stdio(*dial, check=False).returncode == 1

        process = runs.start("--stdio", "--host-port", port, *dial[:2], dial[2] + "; cat <&3")
        listener.settimeout(TIMEOUT)
        with listener.accept()[0] as connection:
            assert connection.recv(6) == b"hello\n"
        assert process.wait() == 0


def test_root_becomes_an_ordinary_account(runs, scratch):
    nobody = pwd.getpwnam("nobody").pw_uid
    scratch.chmod(0o777)
    for args, uid in [([], nobody), (["--user", user().pw_name], user().pw_uid)]:
        env = {"BULKHEAD_DATA_DIR": scratch / f"data-{uid}"}
        process = runs.serve(*args, EXAMPLE, env=env, root=True)
        assert McpClient(process.api, process.path).text("add", {"a": 1, "b": 2}) == "3"
        for pid in process.cgroup.pids():
            assert f"Uid:\t{uid}\t{uid}\t{uid}\t{uid}" in Path(f"/proc/{pid}/status").read_text()
    assert "never mapped" in runs.refusal("--user", "root", EXAMPLE, root=True)


def test_it_needs_no_subordinate_ids(runs, scratch):
    (scratch / "empty").touch()
    subprocess.run(["mount", "--bind", scratch / "empty", "/etc/subuid"], check=True)
    try:
        assert runs.stdio("cat", input="ok").stdout == "ok"
    finally:
        subprocess.run(["umount", "/etc/subuid"], check=True)


@pytest.mark.parametrize("args, words", [
    (["no-such-program"], ["no-such-program", "PATH"]),
    (["--mount", "/no/such/directory", EXAMPLE], ["/no/such/directory"]),
    (["--mount", "/usr/share:/proc", EXAMPLE], ["/proc"]),
    (["sh", "-c", "echo x; echo API_KEY is unset >&2; exit 3"], ["status 3", "API_KEY is unset"]),
    (["--egress", "no such policy", EXAMPLE], ["egress"]),
    (["--listen", "nonsense", EXAMPLE], ["HOST:PORT"]),
])
def test_bad_input_gets_one_message_and_leaves_nothing(runs, args, words):
    message = runs.refusal(*args)
    assert [word for word in words if word not in message] == []


def test_a_server_that_never_answers(runs):
    script = "echo waiting for a login >&2; exec sleep 1000"
    message = runs.refusal("sh", "-c", script, env={"STARTUP_TIMEOUT": "2s"})
    assert "STARTUP_TIMEOUT" in message and "waiting for a login" in message


def test_a_port_in_use(runs):
    port = free_port()
    with socket.create_server(("127.0.0.1", port)):
        message = runs.refusal("--listen", f"127.0.0.1:{port}", EXAMPLE)
    assert f"port {port}" in message and "in use" in message and "--listen" in message
    assert runs.serve("--listen", f"127.0.0.1:{port}", EXAMPLE).api.port == port


def test_a_host_file_that_is_not_mounted_gets_the_fix(runs, scratch):
    script = scratch / "server.sh"
    script.write_text("cat")
    assert f"--mount {script}" in runs.refusal("sh", give(script))


@pytest.mark.parametrize("args, words", [
    ([], "needs a command"),
    (["--memory", "lots", "cat"], "--memory"),
    (["--env", "NOT_SET_HERE", "cat"], "export it"),
    (["--mount", "a:b:c", "cat"], "SRC[:DST][:rw]"),
    (["--volume", "/host:/data", "cat"], "use --mount"),
    (["--stdio", "--listen", ":1", "cat"], "does not go with --stdio"),
])
def test_wrong_usage(runs, args, words):
    assert words in runs.refusal(*args, status=2)


def test_limits_that_were_asked_for_are_enforced_or_refused(runs):
    if cgroups.can_enforce():
        assert "not enforced" not in runs.stdio("--memory", "256m", "cat").stderr
    else:
        assert "memory" in runs.refusal("--memory", "256m", EXAMPLE)
        assert "not enforced" in runs.stdio("cat").stderr
