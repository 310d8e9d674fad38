"""AgentArea's side of the contract: a real Redis and Postgres, and its events."""

import contextlib
import json
import os
import shutil
import signal
import socket
import struct
import tempfile
import uuid
from pathlib import Path

from . import host
from .process import Process, run
from .wait import TIMEOUT, wait_for

CREATED = "MCPServerInstanceCreated"
DELETED = "MCPServerInstanceDeleted"
STATUS = "MCPServerInstanceStatusChanged"
ERROR = "MCPServerInstanceError"


def new_id():
    return str(uuid.uuid4())


def inner_event(kind, data):
    return {"event_id": new_id(), "timestamp": "1760000000.25", "event_type": kind, "data": data}


def faststream_json(kind, data):
    headers = {"correlation_id": "c1", "content-type": "application/json"}
    return json.dumps({"data": json.dumps(inner_event(kind, data)), "headers": headers}).encode()


def cloud_event(kind, data):
    event = {"specversion": "1.0", "type": kind, "source": "agentarea-api", "id": new_id()}
    return json.dumps({**event, "data": data}).encode()


def faststream_binary(kind, data):
    headers = struct.pack(">HH14sH2s", 1, 14, b"correlation_id", 2, b"c1")
    frame = b"\x89BIN\r\n\x1a\n" + struct.pack(">HII", 1, 18, 18 + len(headers)) + headers
    return frame + json.dumps(inner_event(kind, data)).encode()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class RedisConnection:
    def __init__(self, port):
        with socket.create_connection(("127.0.0.1", port), TIMEOUT) as connection:
            self.stream = connection.makefile("rwb")

    def command(self, *words):
        words = [word if isinstance(word, bytes) else str(word).encode() for word in words]
        self.stream.write(b"*%d\r\n" % len(words))
        self.stream.writelines(b"$%d\r\n%s\r\n" % (len(word), word) for word in words)
        self.stream.flush()
        return self.read()

    def read(self):
        line = self.stream.readline()
        kind, rest = line[:1], line[1:-2]
        if kind == b"*":
            return [self.read() for _ in range(int(rest))]
        if kind == b"$":
            return self.stream.read(int(rest) + 2)[:-2].decode()
        assert kind in (b"+", b":"), f"Redis said {line!r}"
        return int(rest) if kind == b":" else rest.decode()


class Subscription:
    """Both outbound channels. `seen` has every event's innermost data, oldest first."""

    def __init__(self, connection):
        self.connection = connection
        self.seen = []
        self.raw = []
        connection.command("SUBSCRIBE", STATUS, ERROR)
        connection.read()

    def until(self, instance_id, status):
        """Reads on to that status, and returns the words on the way; "error" is an Error event."""
        words = []
        while status not in words:
            _, channel, text = self.connection.read()
            self.raw.append(text)
            event = json.loads(text)["data"]
            assert event["event_type"] == channel
            self.seen.append(event["data"])
            if event["data"]["instance_id"] == instance_id:
                words.append(event["data"]["status"] if channel == STATUS else "error")
        return words

    def last_error(self):
        return [data["error"] for data in self.seen if "error" in data][-1]


class Redis:
    """`args` go to redis-server; `login` is what the test's own connections give to AUTH."""

    def __init__(self, *args, login=()):
        self.port = host.free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.args = args
        self.login = login
        self.process = None

    def start(self):
        argv = ["redis-server", "--bind", "127.0.0.1", "--port", self.port, "--save", ""]
        self.process = Process([*argv, *self.args], scoped=False)
        self.process.wait_until(lambda: listens(self.port), "Redis to listen")
        return self

    def kill(self):
        if self.process:
            self.process.stop(signal.SIGKILL)
            self.process.close()

    def connect(self):
        connection = RedisConnection(self.port)
        if self.login:
            connection.command("AUTH", *self.login)
        return connection

    def subscribe(self):
        return Subscription(self.connect())

    def publish(self, channel, message):
        """Waits until somebody listens, since Pub/Sub keeps nothing."""
        connection = self.connect()
        wait_for(lambda: connection.command("PUBLISH", channel, message), "a subscriber")

    def created(self, instance_id, spec, envelope=cloud_event, channel=CREATED, **more):
        data = {"instance_id": instance_id, "name": f"Server {instance_id}", "server_spec_id": None}
        self.publish(channel, envelope(CREATED, {**data, "json_spec": spec, **more}))

    def deleted(self, instance_id, envelope=cloud_event, channel=DELETED):
        self.publish(channel, envelope(DELETED, {"instance_id": instance_id}))


SCHEMA = """
DROP TABLE IF EXISTS mcp_server_instances, encrypted_secrets;
CREATE TABLE mcp_server_instances (
    id uuid PRIMARY KEY, name varchar(255) NOT NULL, workspace_id varchar(255) NOT NULL,
    json_spec json NOT NULL, status varchar(50));
CREATE TABLE encrypted_secrets (
    workspace_id varchar(255), secret_name varchar(255), encrypted_value text,
    UNIQUE (workspace_id, secret_name));
"""


class Postgres:
    password = "pg-password-4711"

    def __init__(self):
        versions = Path("/usr/lib/postgresql").glob("*/bin/postgres")
        self.bin = max(versions, key=lambda path: int(path.parts[-3])).parent
        self.directory = host.give(Path(tempfile.mkdtemp(dir=host.TMP)))
        self.data = self.directory / "data"
        self.port = host.free_port()
        self.url = f"postgresql://postgres:{self.password}@127.0.0.1:{self.port}/postgres"
        self.process = None
        (self.directory / "password").write_text(self.password)
        run([self.bin / "initdb", "--no-sync", "-U", "postgres", "--auth-local=trust",
             "--auth-host=scram-sha-256", "--pwfile", self.directory / "password", self.data])

    def start(self):
        if not (self.process and self.process.running()):
            argv = [self.bin / "postgres", "-F", "-D", self.data, "-h", "127.0.0.1"]
            self.process = Process([*argv, "-p", self.port, "-k", self.directory], scoped=False)
            self.process.wait_output("ready to accept connections")
        return self

    def stop(self):
        self.process.stop(signal.SIGINT)
        self.process.close()

    @contextlib.contextmanager
    def frozen(self):
        def send(number):
            for pid in self.process.cgroup.pids():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

        send(signal.SIGSTOP)
        try:
            yield
        finally:
            send(signal.SIGCONT)

    def close(self):
        self.stop()
        shutil.rmtree(self.directory)

    def sql(self, text, **values):
        """Runs SQL in which :'name' stands for a value."""
        argv = [self.bin / "psql", "-Xq", "-h", self.directory, "-p", self.port, "-U", "postgres"]
        for name, value in {"ON_ERROR_STOP": 1, **values}.items():
            argv += ["-v", f"{name}={value}"]
        run(argv, input=text)

    def put_instance(self, instance_id, spec, workspace="ws-1", status="running"):
        self.sql(
            "DELETE FROM mcp_server_instances WHERE id = :'id'\\;"
            "INSERT INTO mcp_server_instances VALUES (:'id', :'name', :'workspace', :'spec'"
            + (", :'status');" if status else ");"),
            id=instance_id, name=f"Server {instance_id}", workspace=workspace,
            spec=json.dumps(spec), status=status,
        )

    def delete_instance(self, instance_id):
        self.sql("DELETE FROM mcp_server_instances WHERE id = :'id';", id=instance_id)

    def put_secret(self, workspace, name, token):
        self.sql("INSERT INTO encrypted_secrets VALUES (:'workspace', :'name', :'token');",
                 workspace=workspace, name=name, token=token)


def metric(daemon, name):
    """The value of one sample, such as 'calls_total{workspace="a"}', or None."""
    lines = daemon.api.get("/metrics", expect=200).text.splitlines()
    samples = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    return float(samples[f"bulkhead_{name}"]) if f"bulkhead_{name}" in samples else None


def wait_state(daemon, instance_id, state):
    """Waits for one of our states, or with None for the instance to be gone."""
    def reached():
        reply = daemon.api.get(f"/instances/{instance_id}")
        return reply.json.get("state") == state and reply.status in (200, 404) and reply.json

    return daemon.process.wait_until(reached, f"{instance_id} to be {state or 'gone'}")


def wait_rounds(daemon, counter="reconciliations_total"):
    """Waits for a round of reconciliation that began after this call."""
    before = metric(daemon, counter)
    wait_for(lambda: metric(daemon, counter) >= before + 2, counter)


def network_namespaces(daemon):
    """Those that a process of the daemon is in, or holds open."""
    found = set()
    for pid in daemon.pids():
        for link in [Path(f"/proc/{pid}/ns/net"), *Path(f"/proc/{pid}/fd").glob("*")]:
            try:
                found.add(str(link.readlink()))
            except OSError:
                pass
    return {target for target in found if target.startswith("net:")}
