"""Health checks, restarts, crash loops, timeouts, and an instance's log."""

import os
import re
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import TIMEOUT, example_spec, host, shell_spec, wait_for
from harness.images import image_spec, shell
from harness.oci import Layer, file, runnable
from harness.registry import Reply

HTTP_SERVER = """
import http.server, os
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/break":
            Handler.status = 500
        self.send_response(Handler.status)
        self.send_header("Content-Length", "0")
        self.end_headers()
Handler.status = 404
print("on stdout", flush=True)
http.server.HTTPServer(("127.0.0.1", 8080), Handler).serve_forever()
"""


def wrapped(script, **fields):
    """The shell server, after a script that runs at each start."""
    spec = shell_spec(**fields)
    argv = ["-c", script + '\nexec "$@"', "sh", spec["command"], *spec["args"]]
    return {**spec, "command": "/bin/sh", "args": argv}


def wait_restarts(instance, count):
    wait_for(lambda: (now := instance.get())["restarts"] >= count and now["state"] == "running",
             f"restart {count}")


def log_of(instance, query=""):
    return instance.daemon.api.get(f"/instances/{instance.id}/logs{query}", expect=200).text


def test_a_killed_server_comes_back_with_its_files_and_sessions(daemon):
    instance = daemon.create(shell_spec())
    instance.sh("echo kept > ~/file")
    os.kill(daemon.pids(f"python3.{sys.version_info.minor}")[0], signal.SIGKILL)
    wait_restarts(instance, 1)
    assert instance.sh("cat ~/file").stdout == "kept\n"
    assert "signal 9" in log_of(instance)


def test_a_crash_loop_is_reported_and_a_restart_ends_it(daemon):
    script = 'test -e ~/sick && { echo "out of cheese" >&2; (sleep 1; kill $$) & }'
    instance = daemon.create(wrapped(script))
    instance.sh("touch ~/sick")
    daemon.api.post(f"/instances/{instance.id}/restart")

    report = daemon.wait_log("crash loop[^\n]*")[0]
    assert "signal 15" in report and "out of cheese" in report
    assert instance.wait_status("error")["state"] == "failed"

    wait_for(lambda: daemon.cli("exec", instance.id, "--", "sh", "-c", "rm ~/sick",
                                check=False).returncode == 0, "a moment when it runs")
    assert daemon.api.post(f"/instances/{instance.id}/restart").json["status"] == "running"
    assert "error" not in instance.get()


def test_a_hung_server_is_restarted_but_a_busy_one_is_spared(make_daemon):
    daemon = make_daemon(BULKHEAD_HEALTH_INTERVAL="200ms", BULKHEAD_HEALTH_TIMEOUT="1s")
    busy, hung = daemon.create(shell_spec()), daemon.create()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(busy.sh, "sleep 4; echo done")
        os.kill(daemon.pids(host.EXAMPLE.name)[0], signal.SIGSTOP)
        wait_restarts(hung, 1)
        assert call.result().stdout == "done\n"
    assert busy.get()["restarts"] == 0
    assert "unhealthy" in log_of(hung)


def test_an_http_server_is_healthy_below_500(make_daemon):
    daemon = make_daemon(BULKHEAD_HEALTH_INTERVAL="100ms")
    instance = daemon.create({"type": "command", "command": "/usr/bin/python3", "port": 8080,
                              "args": ["-c", HTTP_SERVER], "transport": "http"})
    wait_for(lambda: log_of(instance).count("GET / ") >= 4, "a few checks")
    assert instance.get()["restarts"] == 0 and "on stdout" in log_of(instance)

    daemon.api.get(f"/mcp/{instance.id}/break", expect=500)
    wait_restarts(instance, 1)
    daemon.api.get(f"/mcp/{instance.id}/", expect=404)


def test_a_call_during_a_start_waits_for_it(daemon):
    instance = daemon.create(wrapped("test -e ~/slow && sleep 1"))
    instance.sh("touch ~/slow")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(daemon.api.post, f"/instances/{instance.id}/restart")
        instance.wait_status("starting")
        assert instance.sh("echo answered").stdout == "answered\n"


def test_a_server_may_finish_but_not_outstay_the_shutdown_timeout(make_daemon, scratch):
    daemon = make_daemon(SHUTDOWN_TIMEOUT="2s", BULKHEAD_HOST_MOUNTS=scratch)
    scratch.chmod(0o777)
    shutil.copy(host.EXAMPLE, scratch / "server")
    instance = daemon.create({
        "type": "command",
        "command": "/bin/sh",
        "args": ["-c", "trap '' TERM; /out/server; echo saved > /out/state; sleep 600"],
        "mounts": [{"source": str(scratch), "target": "/out", "writable": True}],
    })
    instance.delete()
    assert (scratch / "state").read_text() == "saved\n"
    assert daemon.pids("sleep") == []


def test_a_reload_keeps_the_server_and_still_masks_its_secret(daemon):
    daemon.cli("secret", "set", "--workspace", "default", "TOKEN", input="marker-secret")
    instance = daemon.create(shell_spec(env_vars=["TOKEN"]))
    pid = instance.get()["sandbox"]["pid"]
    daemon.cli("secret", "set", "--workspace", "default", "TOKEN", input="another-secret")
    daemon.reload()

    instance.sh("echo before-$TOKEN-after > /proc/$PPID/fd/2")
    wait_for(lambda: "before-[secret]-after" in log_of(instance), "the masked line")
    assert instance.get()["sandbox"]["pid"] == pid


def test_a_reload_knows_a_running_server_from_a_starting_one(daemon):
    ready, starting = daemon.create(), daemon.create(wrapped("test -e ~/slow && sleep 600"))
    daemon.cli("update", ready.id)
    pid = ready.get()["sandbox"]["pid"]
    os.kill(daemon.pids(host.EXAMPLE.name)[0], signal.SIGSTOP)  # as if it were busy
    starting.sh("touch ~/slow")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(daemon.api.post, f"/instances/{starting.id}/update")
        wait_for(lambda: daemon.pids("sleep"), "the slow start")
        daemon.reload()

    assert (ready.get()["state"], ready.get()["sandbox"]["pid"]) == ("running", pid)
    assert starting.get()["state"] == "starting"
    os.kill(daemon.pids(host.EXAMPLE.name)[0], signal.SIGCONT)


def test_a_secret_is_masked_where_a_long_line_is_split(daemon):
    secret = "marker-" + "0123456789" * 4
    script = "for n in $(seq 8140 8200); do printf \"%${n}s$API_KEY%300s\\n\" . .; done >&2"
    instance = daemon.create(wrapped(script, environment={"API_KEY": secret}))
    wait_for(lambda: log_of(instance).count("[secret]") == 61, "every line")
    assert not re.search("mark|789", log_of(instance))


def test_the_log_is_rotated_tailed_and_followed(make_daemon):
    daemon = make_daemon(BULKHEAD_MAX_LOG_SIZE="128k")
    instance = daemon.create(wrapped("seq 20000 >&2"))
    wait_for(lambda: log_of(instance, "?tail=2") == "19999\n20000\n", "the last lines")
    assert sum(path.stat().st_size for path in (daemon.state / "logs").iterdir()) <= 128 * 1024

    kept = [int(line) for line in log_of(instance).split()]
    assert len(kept) > 1500 and kept == list(range(kept[0], 20001))
    assert log_of(instance, f"?tail={len(kept) - 1}").split()[0] == str(kept[1])
    assert re.fullmatch(r"\d{4}-\S+Z 20000\n", log_of(instance, "?tail=1&timestamps=1"))

    with daemon.api.open("GET", f"/instances/{instance.id}/logs?tail=0&follow=1") as stream:
        instance.sh("echo later > /proc/$PPID/fd/2")
        assert stream.readline() == b"later\n"
        instance.delete()
        assert b"20000" not in stream.read()


def test_the_defaults_come_from_the_settings(make_daemon):
    daemon = make_daemon(DEFAULT_MEMORY_LIMIT="300m", DEFAULT_CPU_LIMIT="0.25", MCP_NETWORK="net",
                         CONTAINER_NAME_PREFIX="x-", CONTAINER_MANAGED_BY_LABEL="us",
                         CONTAINER_RUNTIME="docker")
    shown = daemon.create(id="one", workspace="acme").get()
    assert (shown["limits"]["memory_bytes"], shown["limits"]["cpu_millis"]) == (300 * 2**20, 250)
    assert (shown["container_name"], shown["network"]) == ("x-one", "net_acme")
    assert shown["labels"]["managed-by"] == "us"
    assert daemon.log().count("CONTAINER_RUNTIME") == 1

    own = daemon.create(example_spec(resources={"memory_limit": "64m"})).get()
    assert own["limits"]["memory_bytes"] == 64 * 2**20


@pytest.fixture
def upgrade(make_daemon, make_mock):
    """An instance of app:1 in a registry whose downloads wait for `mock.open`."""
    mock = make_mock(certificate=None)
    layers = []

    def release(mark, tag):
        layers.append(Layer(file("mark", mark)))
        return mock.push("app", runnable(layers[-1]), tag)

    mock.release = release
    daemon = make_daemon(BULKHEAD_INSECURE_REGISTRIES=mock.host)
    instance = daemon.create(image_spec(mock.release("old", "1")))
    mock.open, mock.failure = threading.Event(), None
    mock.hook = lambda request: (
        request.path.endswith(layers[-1].digest) and mock.open.wait(TIMEOUT) and mock.failure)

    with ThreadPoolExecutor(1) as pool:
        def begin(send, suffix, body=None):
            pulls = log_of(instance).count("pulling")
            reply = pool.submit(send, f"/instances/{instance.id}{suffix}", body)
            wait_for(lambda: log_of(instance).count("pulling") > pulls, "the pull")
            return reply

        yield instance, mock, begin
        mock.open.set()


def test_the_old_server_serves_until_its_new_image_is_there(upgrade):
    instance, mock, begin = upgrade
    api = instance.daemon.api
    before = "old"
    for mark, tag, request in (
        ("moved", "1", (api.post, "/update")),
        ("other", "2", (api.put, "", {"image": f"{mock.host}/app:2"})),
    ):
        mock.release(mark, tag)
        pid = instance.get()["sandbox"]["pid"]
        for mock.failure in (Reply(404), None):
            mock.open.clear()
            reply = begin(*request)
            assert (shell(instance, "cat /mark"), instance.get()["sandbox"]["pid"]) == (before, pid)
            mock.open.set()
            assert reply.result().status == (500 if mock.failure else 200)
        assert shell(instance, "cat /mark") == mark
        before = mark


def test_a_pull_does_not_undo_a_later_change_or_deletion(upgrade):
    instance, mock, begin = upgrade
    api = instance.daemon.api
    overtaken = begin(api.put, "", {"image": mock.release("second", "2")})
    api.put(f"/instances/{instance.id}", {"image": f"{mock.host}/app:1"}, expect=200)
    mock.open.set()
    assert overtaken.result().status == 410 and shell(instance, "cat /mark") == "old"

    mock.open.clear()
    orphaned = begin(api.put, "", {"image": mock.release("third", "3")})
    instance.delete()
    assert orphaned.result().status == 410
