"""A running `bulkhead serve`, its instances, and specs for the servers that tests use most."""

import functools
import itertools
import json
import secrets
import signal
import subprocess
import tempfile
from pathlib import Path

from . import cgroups, host
from .client import Api, McpClient
from .process import Process, bulkhead, check_sanitizers


def example_spec(**fields):
    """The bundled static server: echo{message}, add{a, b} and whoami."""
    return {"type": "command", "command": str(host.EXAMPLE), **fields}


def python_spec(path, *args, **fields):
    """A one-file Python server. Its text is an argument, so it needs no mount."""
    argv = ["-S", "-u", "-c", Path(path).read_text(), *map(str, args)]
    return {"type": "command", "command": "/usr/bin/python3", "args": argv, **fields}


def shell_spec(**fields):
    """A server that runs shell commands in its sandbox, for Instance.sh()."""
    return python_spec(host.SOURCE / "tests/fixtures/shell_server.py", **fields)


def node_server_spec(name, *args, **fields):
    """An official server, such as "server-memory". The daemon must allow mounts of NODE_MODULES."""
    script = host.NODE_MODULES / "@modelcontextprotocol" / name / "dist/index.js"
    mounts = [{"source": str(host.NODE_MODULES), "target": str(host.NODE_MODULES)}]
    mounts += fields.pop("mounts", [])
    argv = [str(script), *map(str, args)]
    return {"type": "command", "command": "node", "args": argv, "mounts": mounts, **fields}


class Instance:
    def __init__(self, daemon, instance_id, workspace, created):
        self.daemon = daemon
        self.id = instance_id
        self.workspace = workspace
        self.created = created
        self.path = f"/mcp/{instance_id}/mcp"
        self.url = daemon.url + self.path

    def get(self):
        return self.daemon.api.get(f"/instances/{self.id}", expect=200).json

    def status(self):
        return self.get()["status"]

    def wait_status(self, *statuses):
        """Returns the instance's description once it has one of the statuses."""
        def reached():
            description = self.get()
            return description["status"] in statuses and description

        return self.daemon.process.wait_until(reached, f"{self.id} to be {statuses}")

    def delete(self):
        self.daemon.api.delete(f"/instances/{self.id}", expect=200)

    def connect(self, token=None, **options):
        """Opens a new MCP session."""
        api = self.daemon.api.with_token(token) if token else self.daemon.api
        return McpClient(api, self.path, **options)

    @functools.cached_property
    def mcp(self):
        """One session, opened at first use."""
        return self.connect()

    def sh(self, script, check=True, **options):
        """Runs a script in a shell_spec() instance. Returns a CompletedProcess."""
        reply = json.loads(self.mcp.text("sh", {"script": script}, **options))
        assert not check or reply["returncode"] == 0, f"{script}: {reply}"
        return subprocess.CompletedProcess(script, **reply)


class Daemon:
    """Upper-case options are settings; None removes one that the harness would set.

    `cgroup` makes the Cgroup of each start; `wrapper` is an argv prefix, such as strace.
    """

    def __init__(self, args=(), root=False, wrapper=(), cgroup=cgroups.Cgroup, **settings):
        self.directory = host.give(Path(tempfile.mkdtemp(prefix="d", dir=host.TMP)))
        self.directory.chmod(0o755)
        self.argv = [*wrapper, host.BULKHEAD, "serve", *args]
        self.root = root
        self.make_cgroup = cgroup
        self.env = {
            "SERVER_PORT": host.free_port(),
            "BULKHEAD_STATE_DIR": self.directory / "state",
            "BULKHEAD_SOCKET": self.directory / "socket",
            "BULKHEAD_ADMIN_TOKEN": secrets.token_hex(24),
            "BULKHEAD_LIMITS": "enforce" if cgroups.can_enforce() else "best-effort",
            "SHUTDOWN_TIMEOUT": "5s",
            **settings,
        }
        self.port = int(self.env["SERVER_PORT"])
        self.url = f"http://127.0.0.1:{self.port}"
        self.state = Path(self.env["BULKHEAD_STATE_DIR"])
        self.socket = self.env["BULKHEAD_SOCKET"]
        self.token = self.env["BULKHEAD_ADMIN_TOKEN"]
        self.api = Api(self.port, self.token)
        self.process = None
        self.earlier_log = ""
        self.numbers = itertools.count(1)

    def spawn(self, **options):
        """Starts the daemon without waiting for it. Returns its Process."""
        if self.process:
            self.process.close()
            self.earlier_log += self.process.stderr()
        self.process = Process(
            self.argv, self.env, root=self.root, cgroup=self.make_cgroup(), scoped=False, **options
        )
        self.pid = self.process.pid
        return self.process

    def start(self, **options):
        self.spawn(**options)
        return self.wait_ready()

    def answers(self):
        try:
            return self.api.get("/health").status == 200
        except OSError:
            return False

    def wait_ready(self):
        self.process.wait_until(self.answers, "GET /health")
        return self

    def refusal(self):
        """Starts a daemon that must refuse to run, and returns what it said."""
        status = self.spawn().wait()
        check_sanitizers(self.process.stderr())
        assert status in (1, 2), f"exit status {status}:\n{self.process.stderr()}"
        return self.process.stderr()

    def stop(self):
        status = self.process.stop()
        check_sanitizers(self.process.stderr())
        assert status == 0, f"exit status {status}:\n{self.process.stderr()[-4000:]}"

    def kill(self):
        self.process.stop(signal.SIGKILL)

    def restart(self):
        self.stop()
        return self.start()

    def pids(self, program=None):
        """Every process of the daemon and its sandboxes, or those of one of our programs."""
        def runs_program(pid):
            try:
                name = Path(f"/proc/{pid}/exe").readlink().name
                return name in (program, f"memfd:{program} (deleted)")
            except OSError:
                return False

        return [pid for pid in self.process.cgroup.pids() if not program or runs_program(pid)]

    def reload(self):
        """Sends SIGHUP, and waits until the next manager answers."""
        before = set(self.pids("manager"))
        self.process.send_signal(signal.SIGHUP)
        self.process.wait_until(lambda: not before & set(self.pids("manager")), "the reload")
        return self.wait_ready()

    def log(self):
        return self.earlier_log + self.process.stderr()

    def wait_log(self, pattern):
        return self.process.wait_output(pattern)

    def cli(self, *args, env=None, **options):
        """Runs a command against this daemon. It must succeed unless check=False."""
        address = {name: self.env[name] for name in ("BULKHEAD_STATE_DIR", "BULKHEAD_SOCKET")}
        return bulkhead(*args, env={**address, **(env or {})}, **options)

    def post_instance(self, spec=None, id=None, workspace="default", name=None, **options):
        """Returns the reply to POST /instances, whatever it is."""
        id = id or f"instance-{next(self.numbers)}"
        return self.api.post("/instances", {
            "instance_id": id,
            "name": name or id,
            "workspace_id": workspace,
            "json_spec": example_spec() if spec is None else spec,
        }, **options)

    def create(self, spec=None, id=None, workspace="default", name=None, **options):
        """Creates an instance, of the example server by default."""
        id = id or f"instance-{next(self.numbers)}"
        reply = self.post_instance(spec, id, workspace, name, expect=201, **options)
        return Instance(self, id, workspace, reply.json)

    def close(self):
        try:
            if self.process and self.process.running():
                self.stop()
        finally:
            if self.process:
                self.process.close()
            subprocess.run(["rm", "-rf", "--one-file-system", self.directory])
