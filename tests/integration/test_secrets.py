"""Secrets from our own store and from AgentArea's: where they go, and where they never do."""

import secrets
from pathlib import Path

from cryptography.fernet import Fernet

from harness import Instance, example_spec, shell_spec
from harness.agentarea import new_id, wait_state


def new_key():
    return Fernet.generate_key().decode()


def encrypt(key, value):
    return Fernet(key).encrypt(value.encode()).decode()


def put(daemon, workspace, name, value, expect=200):
    daemon.api.put(f"/workspaces/{workspace}/secrets/{name}", {"value": value}, expect=expect)


def value_of(instance, variable):
    return instance.sh(f'printf %s "${variable}"').stdout


def test_every_form_of_reference_and_a_new_value_at_the_next_launch(daemon):
    value = "line one\n$(two) '${secret:OWN}' ünï"
    put(daemon, "a", "KEY", value)
    put(daemon, "a", "OWN", "the workspace's")
    put(daemon, "a", "mcp_instance_i_OWN", "the instance's")
    put(daemon, "a", "EMPTY", "")
    spec = shell_spec(env_vars=["OWN", "EMPTY"], environment={
        "WHOLE": "secret_ref:another_instance:KEY",
        "INLINE": "<${secret:OWN}|${secret:OWN}>",
        "PLAIN": "not a secret_ref:KEY",
    })
    spec["args"].append("--password=${secret:OWN}")
    instance = daemon.create(spec, id="i", workspace="a")

    assert value_of(instance, "WHOLE") == value
    assert value_of(instance, "OWN") == "the instance's"
    assert value_of(instance, "INLINE") == "<the instance's|the instance's>"
    assert value_of(instance, "PLAIN") == "not a secret_ref:KEY"
    assert instance.sh('echo "${EMPTY-unset}"').stdout == "\n"
    assert instance.sh("cat /proc/$PPID/cmdline").stdout.endswith("--password=the instance's\0")

    daemon.api.delete("/workspaces/a/secrets/mcp_instance_i_OWN", expect=200)
    daemon.restart()
    assert value_of(instance, "OWN") == "the workspace's"
    listed = daemon.api.get("/secrets?workspace_id=a").json["secrets"]
    assert [secret["name"] for secret in listed] == ["EMPTY", "KEY", "OWN"]


def test_faults_are_reported_together_and_limits_are_exact(daemon):
    put(daemon, "other", "A", "not yours")
    spec = example_spec(env_vars=["A"], environment={
        "B": "secret_ref:B", "C": "hunter2${secret:C", "D": "${secret:hunter2 x}",
    })
    reply = daemon.post_instance(spec, workspace="w", expect=400)
    assert len(reply.json["errors"]) == 4 and "hunter2" not in reply.text
    assert "bulkhead secret set --workspace w A" in reply.text

    put(daemon, "w", "BIG", "x" * 65536)
    put(daemon, "w", "BIG", "x" * 65537, expect=413)
    put(daemon, "w", "a%20b", "x", expect=400)
    put(daemon, "never", "N", 7, expect=400)
    daemon.api.get("/workspaces/never", expect=404)
    daemon.api.delete("/workspaces/w/secrets/A", expect=404)
    bomb = example_spec(args=["${secret:BIG}"] * 100)
    assert "more than" in daemon.post_instance(bomb, workspace="w", expect=400).text
    assert len(value_of(daemon.create(shell_spec(env_vars=["BIG"]), workspace="w"), "BIG")) == 65536


def test_a_marker_reaches_its_server_and_nothing_else(make_daemon, postgres, redis):
    key, instance_id = new_key(), new_id()
    markers = {name: f"marker-{secrets.token_hex(8)}" for name in ("THEIRS", "OURS", "LITERAL")}
    stored_name = f"mcp_instance_{instance_id}_THEIRS"
    postgres.put_secret("intruder", stored_name, encrypt(key, "planted"))
    postgres.put_secret("intruder", "ONLY_THERE", encrypt(key, "planted"))
    postgres.put_secret("ws-1", "THEIRS", encrypt(key, "less specific"))
    postgres.put_secret("ws-1", stored_name, encrypt(key, markers["THEIRS"]))
    daemon = make_daemon(DATABASE_URL=postgres.url, REDIS_URL=redis.url, LOG_LEVEL="DEBUG",
                         SECRET_MANAGER_ENCRYPTION_KEY=key, SKIP_INSTANCE_SYNC="true")
    daemon.cli("secret", "set", "--workspace", "ws-1", "OURS", input=markers["OURS"])
    put(daemon, "intruder", "OURS", "planted")

    spec = shell_spec(env_vars=["OURS"], environment={
        "THEIRS": "secret_ref:instance_123:THEIRS", "LITERAL": markers["LITERAL"],
    })
    postgres.put_instance(instance_id, spec)
    events = redis.subscribe()
    redis.created(instance_id, spec)
    events.until(instance_id, "running")
    instance = Instance(daemon, instance_id, "ws-1", None)
    assert {name: value_of(instance, name) for name in markers} == markers
    refused = daemon.post_instance(example_spec(env_vars=["ONLY_THERE"]), workspace="ws-1")
    assert refused.status == 400 and "ONLY_THERE is missing" in refused.text

    # A server that prints its secrets and dies puts them in reach of the log and of events.
    daemon.reload()
    script = 'echo "leak $THEIRS $OURS" >/proc/$PPID/fd/2; kill -9 $PPID'
    instance.mcp.post({"jsonrpc": "2.0", "id": 99, "method": "tools/call",
                       "params": {"name": "sh", "arguments": {"script": script}}})
    events.until(instance_id, "failed")
    assert "leak" in events.last_error()
    wait_state(daemon, instance_id, "running")

    paths = ["/instances", "/containers", "/instances/health", "/secrets", "/metrics",
             f"/instances/{instance_id}/logs"]
    places = {path: daemon.api.get(path, expect=200).body for path in paths}
    places["log"] = daemon.log().encode()
    places["events"] = "".join(events.raw).encode()
    places.update({pid: Path(f"/proc/{pid}/cmdline").read_bytes() for pid in daemon.pids()})
    places.update({path: path.read_bytes() for path in daemon.state.rglob("*") if path.is_file()})
    assert daemon.state / "state.db-wal" in places
    for marker in [*markers.values(), key, postgres.password]:
        assert [place for place, content in places.items() if marker.encode() in content] == []


def test_agentareas_secrets_with_the_wrong_key_or_no_database(make_daemon, postgres):
    key = new_key()
    postgres.put_secret("w", "GOOD", encrypt(key, "value"))
    postgres.put_secret("w", "FOREIGN", encrypt(new_key(), "value"))
    postgres.put_secret("w", "JUNK", "junk")
    daemon = make_daemon(DATABASE_URL=postgres.url, SECRET_MANAGER_ENCRYPTION_KEY=key)
    put(daemon, "w", "LOCAL", "value")

    spec = example_spec(env_vars=["GOOD", "FOREIGN", "JUNK"])
    foreign, junk = daemon.post_instance(spec, workspace="w", expect=400).json["errors"]
    assert "FOREIGN" in foreign and "SECRET_MANAGER_ENCRYPTION_KEY" in foreign
    assert "JUNK" in junk and "not a Fernet token" in junk

    instance = daemon.create(shell_spec(env_vars=["GOOD"]), workspace="w")
    postgres.stop()
    daemon.create(example_spec(env_vars=["LOCAL"]), workspace="w")
    daemon.restart()
    assert "cannot be read" in wait_state(daemon, instance.id, "failed")["error"]
    postgres.start()
    wait_state(daemon, instance.id, "running")
    assert value_of(instance, "GOOD") == "value"


def test_changing_the_key(daemon):
    first, second = new_key(), new_key()
    put(daemon, "default", "KEY", "value")
    instance = daemon.create(shell_spec(env_vars=["KEY"]))
    key_file = daemon.state / "secret.key"
    assert key_file.stat().st_mode & 0o777 == 0o600

    def start_with(keys):
        daemon.env["SECRET_MANAGER_ENCRYPTION_KEY"] = keys
        daemon.start()
        assert value_of(instance, "KEY") == "value"
        daemon.stop()

    daemon.stop()
    start_with(first)
    key_file.unlink()
    for wrong in (second, None):
        daemon.env["SECRET_MANAGER_ENCRYPTION_KEY"] = wrong
        assert "encrypted with another key" in daemon.refusal()
    start_with(f"{second},{first}")
    start_with(second)
