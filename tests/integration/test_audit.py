"""The audit log, and the command that reads it."""

import json

import pytest

from harness import McpError, give, run, wait_for
from harness.wire import EVENTS_HEAD, Wire, event_data, http_spec, message, new_token, read_event
from harness.wire import script, stdio_spec

either_transport = pytest.mark.parametrize("make_spec", [stdio_spec, http_spec])


def records(daemon, *options, count=0):
    def read():
        found = json.loads(daemon.cli("audit", "--json", *options).stdout)
        return len(found) >= count and [found]

    return wait_for(read, f"{count} audit records")[0]


def stored(daemon):
    return "".join(path.read_text() for path in (daemon.state / "audit").iterdir())


@either_transport
def test_a_call_is_recorded_without_its_contents(module_daemon, make_spec):
    daemon = module_daemon
    instance = daemon.create(make_spec(tools={"deny": ["delete"]}), workspace="acme")
    client = instance.connect(new_token(daemon, "acme", "--name", "agent"))
    client.call("read_file", {"path": "private-marker"})
    client.call("read_dir", {"fail": True})
    for method, params in ("tools/call", {"name": "delete"}), ("no/such", {}):
        with pytest.raises(McpError):
            client.request(method, params)

    found = records(daemon, instance.id, count=5)
    assert [(r["method"], r.get("tool"), r["outcome"]) for r in found] == [
        ("initialize", None, "ok"),
        ("tools/call", "read_file", "ok"),
        ("tools/call", "read_dir", "error"),
        ("tools/call", "delete", "denied"),
        ("no/such", None, "error"),
    ]
    assert {(r["workspace"], r["instance"], r["token"]) for r in found} == {
        ("acme", instance.id, "agent")
    }
    assert found[1]["duration_us"] > 0 and found[1]["time"].endswith("Z")
    assert "private-marker" not in stored(daemon)

    instance.delete()
    [line] = daemon.cli("audit", instance.id, "--outcome", "denied").stdout.splitlines()
    assert f"acme/{instance.id}  agent  tools/call delete" in line


def test_proxied_calls_are_matched_with_their_answers(module_daemon):
    daemon = module_daemon
    instance = daemon.create(http_spec())
    api, path = daemon.api, instance.path

    api.post(path, [message("ping", id=1), message("batched", id="1")], expect=200)
    api.post(path, message("tools/list"), headers={"X-Events": "1"}, expect=200)
    api.post(path, message("broken"), headers=script(""), expect=502)
    api.post(path, body=b'{"id":1,"method":"ping","method":"ping"}', expect=200)
    with api.open("GET", f"/mcp/{instance.id}/sse") as stream:
        api.post(event_data(read_event(stream)), message("tools/call", name="delete"), expect=202)
        read_event(stream)
    api.open("POST", path, message("left"), headers=script(EVENTS_HEAD, {"hold": "x"})).close()

    assert [(r.get("method"), r["outcome"]) for r in records(daemon, instance.id, count=7)] == [
        ("ping", "ok"), ("batched", "error"), ("tools/list", "ok"), ("broken", "failed"),
        (None, "unknown"), ("tools/call", "ok"), ("left", "cancelled"),
    ]


def test_a_request_for_a_closed_path_is_recorded(module_daemon):
    instance = module_daemon.create(http_spec(tools={"deny": ["delete"]}))
    module_daemon.api.get(f"/mcp/{instance.id}/echo", expect=403)
    assert [r["outcome"] for r in records(module_daemon, instance.id, count=1)] == ["denied"]


def test_a_clients_text_cannot_forge_a_record_or_steer_a_terminal(module_daemon):
    instance = module_daemon.create(http_spec())
    name = 'x"}\n{"outcome":"forged"}\x1b[2J\x9b'
    instance.mcp.call(name)
    assert records(module_daemon, instance.id, "--method", "tools/call", count=1)[0]["tool"] == name
    shown = module_daemon.cli("audit", instance.id).stdout
    assert len(shown.splitlines()) == 2 and "\x1b" not in shown


def test_a_token_reads_only_its_own_records(module_daemon):
    daemon = module_daemon
    mine, sibling, _ = instances = [daemon.create(workspace=w) for w in ("own", "own", "foreign")]
    for instance in instances:
        instance.connect()
        records(daemon, instance.id, count=1)

    def visible(*options, query=""):
        api = daemon.api.with_token(new_token(daemon, "own", "--role", "manage", *options))
        lines = api.get(f"/audit{query}", expect=200).text.splitlines()
        return {json.loads(line)["instance"] for line in lines}

    assert visible() == {mine.id, sibling.id}
    assert visible("--instance", mine.id, query="?tail=1") == {mine.id}
    assert visible(query="?workspace=foreign") == set()


@pytest.mark.parametrize("option, word", [("--outcome", "denied"), ("--type", "connection")])
def test_a_mistyped_filter_does_not_look_like_a_clean_log(module_daemon, option, word):
    module_daemon.cli("audit", option, word)
    refusal = module_daemon.cli("audit", option, word[:-1], check=False)
    assert refusal.returncode == 2 and word in refusal.stderr


def test_follow(module_daemon):
    instance = module_daemon.create()
    instance.connect()
    records(module_daemon, instance.id, count=1)
    with module_daemon.api.open("GET", f"/audit?follow&tail=1&instance={instance.id}") as stream:
        assert json.loads(stream.readline())["method"] == "initialize"
        module_daemon.api.post(instance.path, message("ping"), headers=instance.mcp.headers())
        assert "ping" in {json.loads(stream.readline())["method"] for _ in range(2)}


def test_full_adds_arguments_and_results_but_no_secret(make_daemon):
    daemon = make_daemon(BULKHEAD_AUDIT="full")
    secret = 'secret-marker"\\é'
    daemon.cli("secret", "set", "-w", "default", "KEY", input=secret)
    instance = daemon.create(stdio_spec(env_vars=["KEY"]))
    request = message("tools/call", name="read_file", arguments={"a": 1, "b": secret})
    body = json.dumps(request, indent=2).encode()
    daemon.api.post(instance.path, body=body, headers=instance.mcp.headers(), expect=200)
    instance.mcp.call("read_file", {"large": "x" * 100_000})

    small, large = records(daemon, "--tool", "read_file", count=2)
    assert small["arguments"]["a"] == 1 and "read_file" in small["result"]["content"][0]["text"]
    assert large["arguments_bytes"] > 100_000 and "result" not in large
    assert "secret-marker" not in stored(daemon)


def test_off_records_nothing(make_daemon):
    daemon = make_daemon(BULKHEAD_AUDIT="off")
    assert "echo" in daemon.create().mcp.tools()
    daemon.stop()
    assert stored(daemon) == ""


def test_a_full_disk_fails_no_call_and_the_loss_is_recorded(make_daemon):
    daemon = make_daemon(start=False)
    directory = daemon.state / "audit"
    daemon.state.mkdir(0o700)
    directory.mkdir()
    give(daemon.state)
    run(["mount", "-t", "tmpfs", "-o", "size=64k,mode=0700", "tmpfs", directory], root=True)
    try:
        (give(directory) / "filler").write_bytes(bytes(64 * 1024))
        client = daemon.start().create().mcp
        client.tools()
        daemon.wait_log("audit records are being lost")

        (directory / "filler").unlink()
        client.request("ping")
        wait_for(lambda: 3 == sum(record.get("records", 1) for record in records(daemon)))
        assert "records were lost" in daemon.cli("audit").stdout
        daemon.stop()
    finally:
        run(["umount", "--lazy", directory], root=True)


def test_rotation_keeps_the_newest_records_in_order(make_daemon):
    daemon = make_daemon(BULKHEAD_AUDIT_SIZE="4k")
    instance = daemon.create(http_spec())
    with Wire(daemon) as wire:
        for number in range(300):
            body = json.dumps(message(f"m{number}")).encode()
            wire.send(wire.head("POST", instance.path, f"Content-Length: {len(body)}") + body)
            assert wire.response().status == 200
    daemon.restart()

    sizes = [path.stat().st_size for path in (daemon.state / "audit").iterdir()]
    assert len(sizes) == 5 and max(sizes) <= 4096
    methods = [record["method"] for record in records(daemon)]
    assert len(methods) > 80 and methods == [f"m{n}" for n in range(300 - len(methods), 300)]
    assert [record["method"] for record in records(daemon, "--tail", "60")] == methods[-60:]
    assert records(daemon, "--tail", "0") == records(daemon, "--since", "1ms") == []
    assert len(records(daemon, "--since", "1h", "--tail", "999")) == len(methods)
