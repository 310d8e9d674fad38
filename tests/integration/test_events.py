"""Redis in both directions, and GET /events."""

import json
import re
import signal
from http.client import IncompleteRead

import pytest

from harness import Instance, example_spec, free_port, give, run, shell_spec, wait_for
from harness.agentarea import CREATED, metric, new_id, wait_state


def test_status_events_have_the_shape_that_agentarea_reads(make_daemon, redis):
    make_daemon(REDIS_URL=redis.url)
    events, instance_id = redis.subscribe(), new_id()
    redis.created(instance_id, example_spec(), name="Team \"Notes\"",
                  channel="agentarea.events.mcp.instance.created")
    assert events.until(instance_id, "running") == ["validating", "starting", "running"]

    message = json.loads(events.raw[-1])
    assert message["headers"] == {}
    assert re.fullmatch(r"evt_\d{8}_\d{6}_\w{8}", message["data"]["event_id"])
    assert message["data"]["data"] == {
        "instance_id": instance_id, "name": "Team \"Notes\"", "status": "running",
        "container_id": instance_id, "url": f"/mcp/{instance_id}",
        "timestamp": message["data"]["data"]["timestamp"],
    }
    assert len({json.loads(text)["data"]["event_id"] for text in events.raw}) == 3

    redis.deleted(instance_id, channel="agentarea.events.mcp.instance.deleted")
    assert events.until(instance_id, "stopped") == ["stopped"]


def test_every_failure_is_published_and_bad_messages_disturb_nothing(make_daemon, redis):
    daemon = make_daemon(REDIS_URL=redis.url)
    events = redis.subscribe()
    frame = b"\x89BIN\r\n\x1a\n\0\1" + b"\xff" * 8
    junk = [b"", b"\xff\x00", b"[" * 100_000, b'{"data": {}}', frame]
    for message in junk:
        redis.publish(CREATED, message)
    redis.deleted(new_id())

    for spec, cause in [
        (None, "json_spec"),
        ({"type": "docker", "port": 70000}, "port"),
        (example_spec(env_vars=["TOKEN"]), "no workspace"),
        ({"type": "command", "command": "sh", "args": ["-c", "echo oops >&2; exit 7"]}, "oops"),
    ]:
        instance_id = new_id()
        redis.created(instance_id, spec)
        assert events.until(instance_id, "failed")[-2:] == ["error", "failed"]
        assert cause in events.last_error()

    redis.created("good", example_spec())
    events.until("good", "running")
    assert metric(daemon, "events_rejected_total") == len(junk)


def test_a_crash_is_published_with_its_reason(make_daemon, redis):
    daemon = make_daemon(REDIS_URL=redis.url)
    events = redis.subscribe()
    instance = daemon.create(shell_spec())
    events.until(instance.id, "running")
    instance.mcp.post({"jsonrpc": "2.0", "id": 9, "method": "tools/call",
                       "params": {"name": "sh", "arguments": {"script": "kill -9 $PPID"}}})
    assert events.until(instance.id, "running") == ["error", "failed", "starting", "running"]
    assert re.search("KILL|signal 9", events.last_error())


def test_the_event_and_the_request_give_one_instance_in_either_order(make_daemon, redis):
    daemon = make_daemon(REDIS_URL=redis.url, BULKHEAD_AUTH="none")
    first, second, raced = new_id(), new_id(), [new_id() for _ in range(5)]

    def post(instance_id):
        return daemon.post_instance(id=instance_id, name=f"Server {instance_id}", workspace="ws")

    redis.created(first, example_spec())
    assert wait_state(daemon, first, "running")["workspace_id"] != "ws"
    assert post(first).status == 201
    assert post(first).status == 409

    pid = post(second).json["sandbox"]["pid"]
    redis.created(second, example_spec())
    for instance_id in raced:
        redis.created(instance_id, example_spec())
        assert post(instance_id).status == 201
    redis.created("last", example_spec(), workspace_id="ws")
    wait_state(daemon, "last", "running")

    listed = daemon.api.get("/instances").json["instances"]
    assert sorted(i["id"] for i in listed) == sorted([first, second, *raced, "last"])
    assert {(i["workspace_id"], i["state"]) for i in listed} == {("ws", "running")}
    assert wait_state(daemon, second, "running")["sandbox"]["pid"] == pid
    wait_for(lambda: len(daemon.pids("hello-mcp")) == len(listed), "one server each")
    wait_for(lambda: daemon.api.get("/workspaces").json["total"] == 1, "no solitary workspace")


def test_instances_without_a_workspace_share_nothing(make_daemon, redis):
    daemon = make_daemon(REDIS_URL=redis.url)
    ids = [new_id(), new_id()]
    for instance_id in ids:
        redis.created(instance_id, shell_spec(volumes=[{"name": "v", "target": "/v"}]), name="Same")
    described = [wait_state(daemon, instance_id, "running") for instance_id in ids]
    assert described[0]["sandbox"]["host_uid"] != described[1]["sandbox"]["host_uid"]

    one, other = (Instance(daemon, instance_id, None, None) for instance_id in ids)
    one.sh("touch /v/mine")
    daemon.reload()
    assert (one.sh("ls /v").stdout, other.sh("ls /v").stdout) == ("mine\n", "")
    daemon.api.post("/tokens", {"workspace_id": described[0]["workspace_id"]}, expect=400)

    for instance_id in ids:
        redis.deleted(instance_id)
    wait_for(lambda: daemon.api.get("/workspaces").json["total"] == 0, "the workspaces to go")
    assert not list(daemon.state.glob("volumes/*/*"))


def test_events_wait_for_redis_across_a_crash_and_go_out_in_order(make_daemon, make_redis):
    redis = make_redis()
    daemon = make_daemon(REDIS_URL=redis.url)
    daemon.create(id="a").delete()
    daemon.create(id="b").delete()
    daemon.api.put("/workspaces/later", {}, expect=200)  # commits are in order
    daemon.kill()
    daemon.start()
    assert metric(daemon, "redis_up") == 0

    events = redis.start().subscribe()
    events.until("b", "stopped")
    life = ["validating", "starting", "running", "stopped"]
    assert [(e["instance_id"], e["status"]) for e in events.seen] == [
        (instance_id, status) for instance_id in "ab" for status in life
    ]

    wait_for(lambda: metric(daemon, "events_queued") == 0)
    redis.kill()
    daemon.reload()
    events = redis.start().subscribe()
    redis.created("c", example_spec())
    events.until("c", "running")
    assert {e["instance_id"] for e in events.seen} == {"c"}


def test_a_frozen_redis_does_not_stall_the_daemon(make_daemon, redis):
    daemon = make_daemon(REDIS_URL=redis.url)
    events = redis.subscribe()
    wait_for(lambda: metric(daemon, "redis_up"))
    redis.process.send_signal(signal.SIGSTOP)
    instance = daemon.create()
    assert instance.mcp.text("echo", {"message": "hi"}).endswith("hi")
    redis.process.send_signal(signal.SIGCONT)
    assert events.until(instance.id, "running")[-1] == "running"


def test_an_oversized_message_costs_only_itself(make_daemon, redis):
    daemon = make_daemon(REDIS_URL=redis.url, BULKHEAD_MAX_BODY_SIZE="64k")
    redis.created("large", example_spec(environment={"A": "x" * 1_000_000}))
    daemon.wait_log("larger than")
    daemon.wait_log("subscriber .* works again")
    redis.created("fits", example_spec(environment={"A": "x" * 60_000}))
    wait_state(daemon, "fits", "running")
    daemon.api.get("/instances/large", expect=404)


def make_certificate(directory, name, subject):
    key, certificate = directory / f"{name}.key", directory / f"{name}.pem"
    run(["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256",
         "-nodes", "-subj", f"/CN={name}", "-addext", f"subjectAltName={subject}",
         "-keyout", key, "-out", certificate])
    return give(key), certificate


PASSWORD = "p@ss/word:4711"
ENCODED = "p%40ss%2Fword%3A4711"


@pytest.mark.parametrize("url, trusted, complaint", [
    ("redis://:{password}@127.0.0.1:{port}/3", None, None),
    ("rediss://bulkhead:{password}@localhost:{tls_port}", "redis", None),
    ("redis://bulkhead:wrong-{password}@127.0.0.1:{port}", None, "WRONGPASS"),
    ("redis://127.0.0.1:{port}", None, "NOAUTH"),
    ("rediss://bulkhead:{password}@localhost:{tls_port}", "other", "certificate is refused"),
    ("rediss://bulkhead:{password}@127.0.0.1:{tls_port}", "redis", "IP address mismatch"),
], ids=["password", "acl-tls", "wrong-password", "no-password", "wrong-ca", "wrong-name"])
def test_logins_and_tls(make_daemon, make_redis, scratch, url, trusted, complaint):
    key, certificate = make_certificate(scratch, "redis", "DNS:localhost")
    make_certificate(scratch, "other", "DNS:localhost")
    tls_port = free_port()
    redis = make_redis(
        "--requirepass", PASSWORD, "--tls-port", tls_port, "--tls-auth-clients", "no",
        "--tls-cert-file", certificate, "--tls-key-file", key,
        "--user", "bulkhead", "on", f">{PASSWORD}", "resetchannels", "&MCPServerInstance*",
        "&agentarea.events.mcp.instance.*", "+subscribe", "+publish", "+ping", login=[PASSWORD],
    ).start()
    daemon = make_daemon(
        REDIS_URL=url.format(password=ENCODED, port=redis.port, tls_port=tls_port),
        BULKHEAD_REDIS_CA_FILE=trusted and scratch / f"{trusted}.pem", WARM_POOL_SIZE=0,
    )
    if complaint:
        daemon.wait_log(complaint)
        assert metric(daemon, "redis_up") == 0
    else:
        events = redis.subscribe()
        redis.created("i", example_spec())
        events.until("i", "running")
    assert PASSWORD not in daemon.log() and ENCODED not in daemon.log()


@pytest.mark.parametrize("name, value", [
    ("REDIS_URL", "http://:hunter2@127.0.0.1"),
    ("DATABASE_URL", "postgresql://u:hunter2@[127.0.0.1/db"),
    ("POSTGRES_SSLMODE", "hunter2"),
    ("SECRET_MANAGER_ENCRYPTION_KEY", "hunter2"),
])
def test_a_bad_setting_is_named_and_not_quoted(make_daemon, name, value):
    said = make_daemon(start=False, POSTGRES_HOST="127.0.0.1", **{name: value}).refusal()
    assert name in said and "hunter2" not in said


def read_states(stream, last):
    """The (id, state) of each server-sent event, up to `last`."""
    states = []
    while last not in states:
        line = stream.readline()
        assert line, f"the stream ended after {states}"
        if line.startswith(b"data:"):
            event = json.loads(line[5:])
            states.append((event["instance_id"], event["state"]))
    return states


def test_the_event_stream_shows_a_token_only_its_own_until_it_is_revoked(daemon):
    token = daemon.api.post("/tokens", {"workspace_id": "a", "role": "manage"}, expect=201).json
    with daemon.api.open("GET", "/events") as everything, \
            daemon.api.with_token(token["token"]).open("GET", "/events") as own:
        assert own.headers["Content-Type"].startswith("text/event-stream")
        daemon.create(id="theirs", workspace="b")
        daemon.create(id="ours", workspace="a").delete()

        life = ["validating", "starting", "running", "stopping", "deleted"]
        assert read_states(own, ("ours", "deleted")) == [("ours", state) for state in life]
        assert ("theirs", "running") in read_states(everything, ("ours", "deleted"))

        daemon.api.delete(f"/tokens/{token['id']}", expect=200)
        with pytest.raises((AssertionError, ConnectionError, IncompleteRead)):
            read_states(own, None)
