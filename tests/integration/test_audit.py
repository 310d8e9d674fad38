"""The audit log, and the command that reads it."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import McpError, example_spec, give, run, shell_spec, wait_for
from harness.outside import PUBLIC, greet
from harness.wire import EVENTS_HEAD, Wire, event_data, http_spec, message, new_token, read_event
from harness.wire import script, stdio_spec

either_transport = pytest.mark.parametrize("make_spec", [stdio_spec, http_spec])


def records(daemon, *options, count=0, type="call"):
    def read():
        found = json.loads(daemon.cli("audit", "--json", "--type", type, *options).stdout)
        return len(found) >= count and [found]

    return wait_for(read, f"{count} audit records")[0]


def stored(daemon):
    return "".join(path.read_text() for path in (daemon.state / "audit").rglob("*.jsonl*"))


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
    shown = module_daemon.cli("audit", instance.id, "--type", "call").stdout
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
        return {json.loads(line).get("instance") for line in lines} - {None}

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
        wait_for(lambda: 4 == sum(record.get("records", 1) for record in
                                  json.loads(daemon.cli("audit", "--json").stdout)))
        assert "records were lost" in daemon.cli("audit").stdout
        daemon.stop()
    finally:
        run(["umount", "--lazy", directory], root=True)


def test_rotation_keeps_the_newest_records_in_order(make_daemon):
    daemon = make_daemon(BULKHEAD_AUDIT_SIZE="4k")
    instance = daemon.create(http_spec())
    with Wire(daemon) as wire:
        for number in range(500):
            body = json.dumps(message(f"m{number}")).encode()
            wire.send(wire.head("POST", instance.path, f"Content-Length: {len(body)}") + body)
            assert wire.response().status == 200
    daemon.restart()

    sizes = [path.stat().st_size for path in (daemon.state / "audit").rglob("*.jsonl*")]
    assert len(sizes) == 10 and max(sizes) <= 4096
    methods = [record["method"] for record in records(daemon)]
    assert len(methods) > 160 and methods == [f"m{n}" for n in range(500 - len(methods), 500)]
    assert [record["method"] for record in records(daemon, "--tail", "160")] == methods[-160:]
    assert records(daemon, "--tail", "0") == records(daemon, "--since", "1ms") == []
    assert len(records(daemon, "--since", "1h", "--tail", "999")) == len(methods)


def test_a_busy_workspace_does_not_shorten_anothers_history(make_daemon):
    daemon = make_daemon(BULKHEAD_AUDIT_SIZE="4k")
    quiet, gone, busy = (daemon.create(http_spec(), workspace=w) for w in ("..?", "gone", "busy"))
    numbers = itertools.count()

    def flood():
        for _ in range(4):
            daemon.api.post(busy.path, [message("ping", id=n) for n in range(100)], expect=200)
            daemon.api.post(busy.path, message(last := f"m{next(numbers)}"))
            records(daemon, "--method", last, count=1)

    for instance in (quiet, gone):
        instance.mcp.call("read_file")
    records(daemon, "--tool", "read_file", count=2)
    flood()
    assert len(records(daemon, "--tool", "read_file")) == 2
    api = daemon.api.with_token(new_token(daemon, "..?", "--role", "manage"))
    for query in ("", "&tail=5", "&since=1h"):
        [line] = api.get(f"/audit?tool=read_file{query}", expect=200).text.splitlines()
        assert json.loads(line)["instance"] == quiet.id

    daemon.api.delete("/workspaces/gone")
    flood()
    wait_for(lambda: len(records(daemon, "--tool", "read_file")) == 1, "the removed one's to go")


def test_a_new_workspace_does_not_read_its_namesakes_records(module_daemon):
    daemon = module_daemon
    for tool in ("earlier", "later"):
        daemon.api.delete("/workspaces/reused")
        daemon.create(http_spec(), workspace="reused").mcp.call(tool)
        records(daemon, "--tool", tool, count=1)

    api = daemon.api.with_token(new_token(daemon, "reused", "--role", "manage"))
    text = api.get("/audit", expect=200).text
    assert "later" in text and "earlier" not in text
    assert text.count('"POST /instances"') == 1


def test_each_change_is_recorded_with_who_made_it(module_daemon):
    daemon = module_daemon
    token = new_token(daemon, "team", "--role", "manage", "--name", "lead")
    api, spare = daemon.api.with_token(token), new_token(daemon, "team")
    body = {"name": "notes", "json_spec": stdio_spec()}

    api.put("/workspaces/team/secrets/KEY", {"value": "secret-marker"}, expect=200)
    for path in ("/instances/notes?dry_run=1", "/instances/notes", "/instances/notes"):
        api.put(path, body)
    api.post("/instances/notes/health", expect=200)
    api.put("/instances/notes", {"json_spec": {"port": "refused"}}, expect=400)
    api.put("/instances/notes", {"command": ["/bin/false"]}, expect=500)
    daemon.cli("exec", "notes", "--", "true")
    api.delete(f"/tokens/{spare}", expect=200)
    api.delete("/instances/notes", expect=200)

    found = records(daemon, "--workspace", "team", type="change", count=8)
    assert [(r["token"], r["action"], r.get("instance"), r["outcome"]) for r in found[2:]] == [
        ("lead", "PUT /workspaces/{workspace}/secrets/{name}", None, "ok"),
        ("lead", "PUT /instances/{id}", "notes", "ok"),
        ("lead", "PUT /instances/{id}", "notes", "failed"),
        ("local", "POST /instances/{id}/exec", "notes", "ok"),
        ("lead", "DELETE /tokens/{token_id}", None, "ok"),
        ("lead", "DELETE /instances/{id}", "notes", "ok"),
    ]
    assert found[2]["object"] == "KEY" and found[6]["object"] == found[1]["object"]
    assert len(api.get("/audit?type=change").text.splitlines()) == 8
    assert not any(text in stored(daemon) for text in ("secret-marker", token, spare))
    deleted = daemon.cli("audit", "notes")
    assert "lead  DELETE /instances/{id}" in deleted.stdout
    assert "there is no instance 'notes'" in deleted.stderr


def test_a_route_with_no_dry_run_refuses_one(module_daemon):
    instance = module_daemon.create(workspace="dry")
    api, path = module_daemon.api, f"/instances/{instance.id}"

    api.put(f"{path}?dry_run=1", {"json_spec": stdio_spec()}, expect=200)
    api.post(f"{path}/health?dry_run=1", expect=200)
    api.put("/workspaces/dry/secrets/KEY?dry_run=1", {"value": "x"}, expect=400)
    assert "has no dry run" in api.delete(f"{path}?dry_run=1", expect=400).text
    assert "has no dry run" in api.delete(f"{path}?dry_run=yes", expect=400).text
    assert "neither true nor false" in api.delete(f"{path}?dry_run=ture", expect=400).text
    assert api.get("/secrets?workspace_id=dry&dry_run=1", expect=200).json["total"] == 0
    api.delete(f"{path}?dry_run=0", expect=200)
    found = records(module_daemon, "-w", "dry", type="change", count=2)
    assert [r["action"] for r in found[1:]] == ["DELETE /instances/{id}"]


def test_a_change_that_is_cut_short_is_recorded_if_it_was_stored(module_daemon):
    daemon = module_daemon
    hangs = {"type": "command", "command": "/bin/sh", "args": ["-c", "echo begun >&2; sleep 999"]}

    def cut_short(id, changes):
        body = {"name": id, "workspace_id": "cut", "json_spec": hangs}
        with ThreadPoolExecutor() as pool:
            change = pool.submit(daemon.api.put, f"/instances/{id}", body, expect=410)
            wait_for(lambda: "begun" in daemon.cli("logs", id, check=False).stdout, "its start")
            daemon.cli("rm", id)
            change.result()
        found = records(daemon, id, type="change", count=changes)
        return [r["outcome"] for r in found if "PUT" in r["action"]]

    tried = daemon.create(workspace="cut")
    asleep = daemon.create(example_spec(idle_timeout="100ms"), workspace="cut")
    wait_for(lambda: asleep.get()["state"] == "sleeping", "the sleep")
    assert cut_short(tried.id, changes=2) == []
    assert cut_short(asleep.id, changes=3) == ["failed"]
    assert cut_short("newborn", changes=2) == ["failed"]


def test_a_change_names_its_instance_when_the_reply_does_not(module_daemon):
    daemon, broken = module_daemon, {"type": "command", "command": "/bin/false"}
    body = {"name": "broken", "workspace_id": "unnamed", "json_spec": broken}
    workload = {"instance_id": "plane", "workspace_id": "unnamed",
                "image": "agentarea/mcp-bridge", "command": ["/bin/false"]}

    daemon.api.post("/instances", {**body, "instance_id": "posted"}, expect=500)
    daemon.api.put("/instances/put", body, expect=500)
    daemon.api.post("/dataplane/v1/instances", workload, expect=201)
    daemon.api.delete("/dataplane/v1/instances/plane", expect=204)

    found = records(daemon, "--workspace", "unnamed", type="change", count=4)
    assert [(r["instance"], r["outcome"]) for r in found] == [
        ("posted", "failed"), ("put", "failed"), ("plane", "ok"), ("plane", "ok")]


@either_transport
def test_an_errors_text_is_recorded_without_secrets(module_daemon, make_spec):
    daemon = module_daemon
    secret = "hidden-marker" * 30 + '"'
    daemon.cli("secret", "set", "-w", "default", "KEY", input=secret)
    instance = daemon.create(make_spec(env_vars=["KEY"]))
    instance.mcp.call("read_file", {"fail": True, "why": f"bad key {secret}", "more": "x" * 999})
    instance.mcp.call("read_file", {"why": "no error"})
    with pytest.raises(McpError):
        instance.mcp.request("no/such")

    _, failed, fine, unknown = records(daemon, instance.id, count=4)
    assert "bad key [secret]" in failed["message"] and len(failed["message"]) == 300
    assert "message" not in fine and unknown["message"] == "no such method"
    assert "hidden-marker" not in stored(daemon)


def test_since_and_until_take_days_and_dates(module_daemon):
    instance = module_daemon.create()
    instance.connect()
    [record] = records(module_daemon, instance.id, count=1)
    time, day = record["time"], record["time"][:10]

    for *options, found in [
        ("--since", "7d", 1), ("--until", "1d", 0), ("--since", day, "--until", day, 1),
        ("--since", time, 1), ("--until", time, 0), ("--since", f"{time[:16]}-01:00", 0),
    ]:
        assert len(records(module_daemon, instance.id, *options)) == found, options
    for wrong in ("yesterday", "2026-02-30", "2026-03-02T09"):
        refusal = module_daemon.cli("audit", "--until", wrong, check=False)
        assert "2026-03-02T09:15Z" in refusal.stderr
        module_daemon.api.get(f"/audit?since={wrong}", expect=400)


def test_a_summary_groups_by_instance_tool_or_person(module_daemon):
    daemon = module_daemon
    instance = daemon.create(stdio_spec(tools={"deny": ["delete"]}), workspace="sums")
    agent = instance.connect(new_token(daemon, "sums", "--name", "agent"))
    agent.call("read_file")
    agent.call("read_file", {"fail": True})
    with pytest.raises(McpError):
        instance.mcp.call("delete")
    durations = [r["duration_us"] for r in records(daemon, instance.id, count=5)
                 if r.get("tool") == "read_file"]

    def summary(key, *options):
        rows = json.loads(daemon.cli("audit", "--summary", "--json", "-w", "sums", *options).stdout)
        return rows, {row[key]: (row["calls"], row["errors"], row["denied"]) for row in rows}

    assert summary("instance")[1] == {instance.id: (5, 1, 1)}
    assert summary("token", "--by", "person")[1] == {"agent": (3, 1, 0), "admin": (2, 0, 1)}
    rows, counts = summary("tool", "--by", "tool")
    assert counts == {"read_file": (2, 1, 0), "delete": (1, 0, 1)}
    assert [rows[1]["p50_ms"], rows[1]["max_ms"]] == pytest.approx(
        [min(durations) / 1000, max(durations) / 1000], abs=0.051)
    assert "P95 MS" in daemon.cli("audit", "--summary").stdout


def test_a_suggested_allow_list_admits_just_what_was_dialled(outside, make_daemon):
    port = outside.serve(PUBLIC, greet("there"), name="api.example").port
    other = outside.serve(PUBLIC, greet("there")).port
    daemon = make_daemon()
    instance = daemon.create(shell_spec(egress=["api.example"]))

    def dial(place):
        return "there" in instance.sh(f"echo hello | busybox nc {place}", check=False).stdout

    assert dial(f"api.example {port}") and not dial("else.example 1") and not dial("public. 1")
    wait_for(lambda: "else.example" in daemon.cli("audit").stdout, "the records")
    suggested = daemon.cli("egress", "suggest", instance.id)
    assert json.loads(suggested.stdout) == {"egress": [f"api.example:{port}"]}
    assert "else.example was denied" in suggested.stderr
    assert json.loads(daemon.cli("egress", "suggest", "--denied", instance.id).stdout) == {
        "egress": [f"api.example:{port}", "else.example"]}

    spec = shell_spec(**json.loads(suggested.stdout))
    daemon.api.put(f"/instances/{instance.id}", {"json_spec": spec}, expect=200)
    wait_for(lambda: not dial(f"api.example {other}"), "the narrower policy")
    assert dial(f"api.example {port}")
