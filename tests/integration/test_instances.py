"""Creating, showing, changing and deleting instances, and what the validator refuses."""

import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from cryptography.fernet import Fernet

from harness import example_spec, shell_spec, wait_for


def sh_spec(script, **fields):
    return {"type": "command", "command": "/bin/sh", "args": ["-c", script], **fields}


def ids(daemon):
    return [item["id"] for item in daemon.api.get("/instances", expect=200).json["instances"]]


def together(action, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(action, items))


def test_create_call_and_delete(module_daemon):
    daemon = module_daemon
    instance = daemon.create(id="notes-1", name="Team Notes", workspace="acme")
    assert instance.created["status"] == "running"
    assert instance.created["internal_url"] == f"{daemon.url}/mcp/notes-1"
    assert instance.mcp.text("add", {"a": 2, "b": 3}) == "5"

    shown = daemon.api.get("/instances/team-notes", expect=200).json
    assert (shown["id"], shown["workspace_id"]) == ("notes-1", "acme")
    assert daemon.post_instance(id="notes-1", workspace="acme").status == 409
    assert daemon.post_instance(id="notes-1", workspace="other").status == 409

    instance.delete()
    assert "notes-1" not in ids(daemon)
    daemon.api.get("/instances/notes-1", expect=404)
    daemon.api.delete("/instances/notes-1", expect=404)
    daemon.create(id="notes-1", name="Team Notes", workspace="acme").delete()


def test_every_fault_is_reported_at_once(module_daemon):
    reply = module_daemon.api.post("/instances", {
        "instance_id": "../x",
        "json_spec": example_spec(
            resources={"memory_limit": "lots"},
            mounts=[{"source": "/etc"}],
            egress=["10.0.0.1:5432"],
            env_vars=["ABSENT"],
            colour="blue",
        ),
    }, expect=400).json
    for part in ("instance_id", "name is required", "workspace_id", "memory_limit", "/etc",
                 "10.0.0.1", "ABSENT"):
        assert any(part in error for error in reply["errors"]), (part, reply)
    assert any("colour" in warning for warning in reply["warnings"])
    assert reply["valid"] is False and reply["code"] == 400


def test_validation_creates_nothing(module_daemon):
    module_daemon.create({"type": "bundle"}, id="dry-run", workspace="squatter")
    body = {"workspace_id": "acme", "json_spec": example_spec()}
    assert module_daemon.api.post("/instances/validate", body, expect=200).json["valid"]

    before = ids(module_daemon)
    for spec, valid in ((example_spec(), True), ({"type": "command"}, False)):
        body = {"instance_id": "check", "name": "check", "json_spec": spec, "dry_run": True}
        reply = module_daemon.api.post("/containers/validate", body, expect=200).json
        assert reply["valid"] is valid
        assert set(reply) == {"valid", "errors", "warnings", "image_exists", "can_pull",
                              "estimated_size", "timestamp"}
    assert ids(module_daemon) == before


def test_names_collide_only_within_a_workspace(module_daemon):
    daemon = module_daemon
    daemon.create(id="first", name="My Files", workspace="one")
    refused = daemon.post_instance(id="second", name="my-files", workspace="one", expect=400)
    assert "collides" in refused.json["message"]

    daemon.create(id="second", name="My Files", workspace="two")
    daemon.api.get("/instances/my-files", expect=409)
    token = daemon.cli("token", "create", "--workspace", "two", "--role", "manage").stdout.strip()
    assert daemon.api.with_token(token).get("/instances/my-files").json["id"] == "second"


@pytest.mark.parametrize("spec, words", [
    ({"type": "command", "command": "no-such-program"}, ["no-such-program"]),
    (sh_spec("echo 'no API key' >&2; exit 3"), ["status 3", "no API key"]),
    (sh_spec("echo waiting >&2; sleep 600"), ["STARTUP_TIMEOUT", "waiting"]),
    (example_spec(environment={"KEY": "line\n" * 1025}), ["1024 lines", "mount"]),
    (sh_spec("sleep 600", transport="http", port=81), ["port 81", "STARTUP_TIMEOUT"]),
])
def test_a_failed_start_says_why_and_leaves_nothing(make_daemon, spec, words):
    daemon = make_daemon(STARTUP_TIMEOUT="2s", MAX_CONTAINERS=1)
    reply = daemon.post_instance(spec, id="doomed", expect=500).json
    assert reply["error"] == "instance_creation_failed"
    assert all(word in reply["message"] for word in words), reply["message"]
    assert ids(daemon) == [] and list((daemon.state / "logs").iterdir()) == []

    daemon.env["STARTUP_TIMEOUT"] = "60s"
    daemon.restart().create(id="doomed")


def test_concurrent_creations_cannot_pass_a_limit_together(make_daemon):
    daemon = make_daemon(MAX_CONTAINERS=5)
    daemon.cli("workspace", "set", "small", "--instances", "2")

    def race(workspace):
        return together(lambda _: daemon.post_instance(workspace=workspace), range(12))

    for workspace, room, limit in (("small", 2, "--instances"), ("large", 3, "MAX_CONTAINERS")):
        replies = race(workspace)
        assert sorted(reply.status for reply in replies) == [201] * room + [400] * (12 - room)
        assert all(limit in reply.json["message"] for reply in replies if reply.status == 400)


def test_concurrent_changes_cannot_take_one_name_together(module_daemon):
    daemon = module_daemon
    rivals = [daemon.create({"type": "bundle"}, workspace="rivals").id for _ in range(8)]
    for name in ("prize", "second prize", "third prize"):
        replies = together(lambda id: daemon.api.put(f"/instances/{id}", {"name": name}), rivals)
        assert sorted(reply.status for reply in replies) == [200] + [400] * 7


def test_concurrent_changes_of_parts_all_hold(module_daemon):
    instance = module_daemon.create()
    names = [f"V{number}" for number in range(6)]
    path = f"/instances/{instance.id}"
    together(lambda name: module_daemon.api.put(path, {"environment": {name: "x"}}, expect=200),
             names)
    assert sorted(instance.get()["environment"]) == names


def test_a_change_behind_a_deletion_creates_nothing(make_daemon):
    daemon = make_daemon(SHUTDOWN_TIMEOUT="2s")
    spec = shell_spec()
    spec.update(command="/bin/sh", args=["-c", 'trap "" TERM; "$@"; sleep 600', "sh",
                                         spec["command"], *spec["args"]])
    instance = daemon.create(spec)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(instance.delete)
        wait_for(lambda: daemon.api.get(f"/instances/{instance.id}").json.get("state") != "running",
                 "the deletion to begin")
        daemon.api.put(f"/instances/{instance.id}", {"environment": {"A": "b"}}, expect=404)
    assert ids(daemon) == []


def test_an_instance_token_cannot_widen_its_instance(make_daemon, scratch):
    daemon = make_daemon(BULKHEAD_HOST_MOUNTS=scratch)
    for name in ("OWN", "OTHER"):
        daemon.api.put(f"/workspaces/default/secrets/{name}", {"value": "value"}, expect=200)
    spec = example_spec(env_vars=["OWN"], volumes=[{"name": "own", "target": "/own"}],
                        mounts=[{"source": str(scratch), "target": "/in"}])
    daemon.create(spec, id="mine")
    token = daemon.cli("token", "create", "--workspace", "default", "--role", "manage",
                       "--instance", "mine", "--instance", "absent").stdout.strip()
    api = daemon.api.with_token(token)

    for body in (
        {"name": "another"},
        {"service_name": "another"},
        {"environment": {"A": "secret_ref:OTHER"}},
        {"environment": {"A": "${secret:OTHER}"}},
        {"json_spec": {**spec, "env_vars": ["OWN", "OTHER"]}, "name": "mine"},
        {"json_spec": {**spec, "args": ["${secret:OTHER}"]}},
        {"json_spec": {**spec, "volumes": [{"name": "other", "target": "/own"}]}},
        {"json_spec": {**spec, "mounts": [{**spec["mounts"][0], "writable": True}]}},
    ):
        api.put("/instances/mine", body, expect=403)
        api.put("/instances/mine?dry_run=1", body, expect=403)
        daemon.api.put("/instances/mine?dry_run=1", body, expect=200)
    api.put("/instances/absent", {"name": "absent", "json_spec": spec}, expect=404)
    assert api.put("/instances/mine", {"environment": {"A": "b"}}).json["result"] == "updated"


def test_put_changes_only_what_differs(module_daemon):
    api = module_daemon.api
    body = {"name": "put", "workspace_id": "default", "json_spec": shell_spec()}

    def put(body, query=""):
        return api.put(f"/instances/put{query}", body).json

    assert put(body, "?dry_run=1")["result"] == "created"
    api.get("/instances/put", expect=404)
    first = put(body)
    again = put(body)
    assert (first["result"], again["result"]) == ("created", "unchanged")
    assert first["sandbox"]["pid"] == again["sandbox"]["pid"]

    changed = put({"environment": {"COLOUR": "blue"}, "resources": {"limits": {"memory": "1Gi"}}})
    assert changed["result"] == "updated" and changed["limits"]["memory_bytes"] == 2**30
    assert changed["sandbox"]["pid"] != first["sandbox"]["pid"]

    assert put({"resources": {"limits": {"memory": "lots"}}})["code"] == 400
    assert put({**body, "workspace_id": "elsewhere"})["code"] == 409
    assert api.get("/instances/put").json["sandbox"]["pid"] == changed["sandbox"]["pid"]
    api.put("/instances/absent", {"port": 1}, expect=404)


def test_members_beside_the_spec_override_it_or_are_refused(module_daemon):
    spec = example_spec()
    del spec["type"]
    path = f"/instances/{module_daemon.create(spec).id}"

    def put(expect, **body):
        return module_daemon.api.put(path, body, expect=expect).json

    assert put(200, command=[spec["command"], "x"])["json_spec"]["args"] == ["x"]
    assert "array" in put(400, command="/bin/sh -c true")["message"]
    assert "4096 values" in put(400, environment={f"V{n}": 1 for n in range(5000)})["message"]


def test_the_server_gets_its_variables_and_no_reply_shows_them(module_daemon):
    spec = shell_spec(environment={"GREETING": "marker-value"}, labels={"workspace_id": "theirs"})
    instance = module_daemon.create(spec, id="variables")
    seen = instance.sh("echo $GREETING $MCP_INSTANCE_ID $MCP_SERVICE_NAME $MCP_CONTAINER_PORT")
    assert seen.stdout.split() == ["marker-value", "variables", "variables", "8080"]

    assert "GREETING" in instance.get()["environment"]
    assert instance.get()["labels"]["workspace_id"] == "default"
    assert "marker-value" not in module_daemon.api.get("/instances").text + module_daemon.log()
    assert not any(b"marker-value" in path.read_bytes()
                   for path in module_daemon.state.glob("state.db*"))


def test_url_and_bundle_specs_take_no_slot_but_count_for_the_workspace(make_daemon):
    daemon = make_daemon(MAX_CONTAINERS=1, BULKHEAD_WORKSPACE_INSTANCES=3)
    daemon.create()
    for spec in ({"type": "url", "url": "http://127.0.0.1:1/mcp"}, {"type": "bundle"}):
        instance = daemon.create(spec)
        assert instance.status() == "running" and "sandbox" not in instance.get()
    assert daemon.restart().api.get("/instances").json["total"] == 3

    refused = daemon.post_instance({"type": "bundle"}, expect=400)
    assert "--instances" in refused.json["message"]
    daemon.cli("workspace", "set", "default", "--instances", "4")
    daemon.create({"type": "bundle"})


def test_what_was_acknowledged_survives_a_crash(daemon):
    kept, deleted = daemon.create(shell_spec()), daemon.create()
    kept.sh("echo data > ~/file")
    deleted.delete()
    daemon.kill()
    daemon.start()
    assert ids(daemon) == [kept.id]
    assert kept.sh("cat ~/file").stdout == "data\n"


def store_spec(daemon, instance_id, spec):
    """Puts a spec past the validator, as an earlier release might have."""
    with closing(sqlite3.connect(daemon.state / "state.db")) as db, db:
        wrapped, = db.execute("SELECT value FROM meta WHERE name = 'data_key'").fetchone()
        key = Fernet((daemon.state / "secret.key").read_text().strip()).decrypt(wrapped.encode())
        sealed = Fernet(key).encrypt(json.dumps(spec).encode()).decode()
        db.execute("UPDATE instances SET record = json_set(record, '$.sealed_spec', ?) "
                   "WHERE id = ?", (sealed, instance_id))


def test_a_stored_spec_that_is_refused_fails_only_its_instance(daemon):
    good, bad, empty = daemon.create(), daemon.create(), daemon.create()
    daemon.stop()
    store_spec(daemon, bad.id, example_spec(egress=["no such host"]))
    store_spec(daemon, empty.id, {"type": "command"})
    daemon.start()

    assert good.mcp.text("add", {"a": 1, "b": 2}) == "3"
    for instance, word in ((bad, "egress"), (empty, "command")):
        for action in ("restart", "update"):
            reply = daemon.api.post(f"/instances/{instance.id}/{action}", expect=500)
            assert word in reply.json["message"] and "sandbox" not in instance.get()
        daemon.api.post(instance.path, {"jsonrpc": "2.0", "id": 1, "method": "ping"}, expect=503)
    daemon.api.put(f"/instances/{bad.id}", {"json_spec": example_spec()}, expect=200)
    assert bad.mcp.text("add", {"a": 1, "b": 2}) == "3"
    empty.delete()


def test_deleting_does_not_wait_for_a_start(daemon):
    with ThreadPoolExecutor(1) as pool:
        creation = pool.submit(daemon.post_instance, sh_spec("cat >/dev/null"), "slow")
        daemon.process.wait_until(lambda: "slow" in ids(daemon), "the instance")
        daemon.api.delete("/instances/slow", expect=200)
        assert creation.result().status == 410
    assert ids(daemon) == []
