"""What the benchmarks share: results, a daemon set up as users run it, and timed clients."""

import contextlib
import itertools
import json
import math
import re
import socket
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from harness import host, run, wait_for
from harness.client import Api, McpClient
from harness.daemon import Daemon

PEERS = host.CACHE / "peers/node_modules/.bin"
LOAD = host.BUILD / "tests/bench/load"
PACE = host.BUILD / "tests/bench/pace"
FIRST_REPLY = host.BUILD / "tests/bench/first_reply"
BACKEND = host.BUILD / "tests/bench/backend"

POLICY = {"tools": {"deny": ["whoami"]}}
INITIALIZE = {
    "jsonrpc": "2.0",
    "id": 0,
    "method": "initialize",
    "params": {
        "protocolVersion": "2025-11-25",
        "capabilities": {},
        "clientInfo": {"name": "bench", "version": "1"},
    },
}

CONTENT_LENGTH = re.compile(rb"\r\nContent-Length: (\d+)")

numbers = itertools.count(1)


@dataclass
class Figure:
    """Samples of one quantity. `tail` is a latency that goes with them, as text."""

    name: str
    unit: str
    samples: list = field(default_factory=list)
    tail: str = ""

    @property
    def median(self):
        return statistics.median(self.samples)

    def __str__(self):
        spread = f"{plain(min(self.samples))} to {plain(max(self.samples))}"
        notes = ", ".join(filter(None, [spread * (len(self.samples) > 1), self.tail]))
        return f"{plain(self.median)} {self.unit}" + f" ({notes})" * bool(notes)


@dataclass
class Result:
    """How two figures compare, or a figure by itself, and the bound that it should keep, if any."""

    work: str
    ours: Figure
    peer: Figure = None
    at_least: float = None
    at_most: float = None
    inverted: bool = False  # the ratio is the peer's over ours: "so many times faster"
    difference: bool = False  # ours less the peer's, in place of a ratio
    failed_calls: int = 0  # any misses the target

    @property
    def value(self):
        if self.difference:
            return self.ours.median - self.peer.median
        ratio = self.ours.median / (self.peer.median if self.peer else 1)
        return 1 / ratio if self.inverted else ratio

    @property
    def has_target(self):
        return bool(self.at_least or self.at_most)

    @property
    def met(self):
        within = (self.at_least or -math.inf) <= self.value <= (self.at_most or math.inf)
        return within and not self.failed_calls


def plain(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def scratch():
    directory = Path(tempfile.mkdtemp(dir=host.TMP))
    directory.chmod(0o755)
    return host.give(directory)


def wait_port(port):
    def accepts():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_for(accepts, f"port {port}")


@contextlib.contextmanager
def serving(prefix=host.PREFIX, **settings):
    daemon = Daemon(**settings)
    daemon.argv[0] = prefix / "bin/bulkhead"
    try:
        yield daemon.start()
    finally:
        daemon.close()


def call_token(daemon, workspace="default"):
    return daemon.api.post("/tokens", {"workspace_id": workspace}, expect=201).json["token"]


def backend_spec(**fields):
    """backend.c. The daemon must allow mounts of its directory."""
    return {"type": "command", "command": str(BACKEND), "args": ["8080"], "port": 8080,
            "transport": "http", "mounts": [{"source": str(BACKEND)}], **fields}


def own_memory_kb(daemon, server=host.EXAMPLE.name, kinds=("Pss:",)):
    """The PSS of every process but the servers: the launcher, the manager, the fronts, the
    workers, the gateway, the pool and the inits."""
    time.sleep(2)  # until the pool is full and the last sandboxes have gone
    total = 0
    for pid in set(daemon.pids()) - set(daemon.pids(server)):
        try:
            lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        except OSError:
            continue
        total += sum(int(line.split()[1]) for line in lines if line.startswith(kinds))
    return total


def wait_running(daemon, servers, workers):
    wait_for(lambda: len(daemon.pids(host.EXAMPLE.name)) == servers, f"{servers} servers")
    wait_for(lambda: len(daemon.pids("worker")) <= workers, "quiet workspaces' workers to leave")


class Launcher:
    """Creates instances over one open connection, as a control plane does. http.client would add
    a tenth to a launch, and the peers are timed from C."""

    def __init__(self, daemon):
        self.wire = socket.create_connection((daemon.api.address, daemon.port))
        self.fields = (f"Host: {daemon.api.address}:{daemon.port}\r\n"
                       f"Authorization: Bearer {daemon.token}\r\n"
                       "Content-Type: application/json\r\n"
                       "Accept: application/json, text/event-stream\r\n")

    def ask(self, method, path, body=b""):
        head = f"{method} {path} HTTP/1.1\r\n{self.fields}Content-Length: {len(body)}\r\n\r\n"
        self.wire.sendall(head.encode() + body)

    def answer(self, expect):
        data = b""
        while True:
            data += (more := self.wire.recv(1 << 16))
            assert more, f"the connection ended after {data}"
            head, end, body = data.partition(b"\r\n\r\n")
            if end and len(body) == int(CONTENT_LENGTH.search(head)[1]):
                assert head.startswith(b"HTTP/1.1 %d " % expect), data
                return body

    def send(self, method, path, body, expect):
        self.ask(method, path, body)
        return self.answer(expect)

    def create(self, spec, workspace="default"):
        name = f"bench-{next(numbers)}"
        body = {"instance_id": name, "name": name, "workspace_id": workspace, "json_spec": spec}
        self.send("POST", "/instances", json.dumps(body).encode(), 201)
        return name

    def delete(self, name):
        self.send("DELETE", f"/instances/{name}", b"", 200)

    def launch(self, spec, workspace="default"):
        """Returns the new instance, and the milliseconds from POST to its first MCP reply."""
        handshake = json.dumps(INITIALIZE).encode()
        began = time.perf_counter()
        name = self.create(spec, workspace)
        reply = self.send("POST", f"/mcp/{name}/mcp", handshake, 200)
        took = (time.perf_counter() - began) * 1000
        assert b'"serverInfo"' in reply, reply
        return name, took

    def time_launches(self, spec, count, pause=0.05):
        """The pause lets a pool refill and the last sandbox go, as between real launches."""
        samples = []
        for _ in range(count):
            name, took = self.launch(spec)
            samples.append(took)
            self.delete(name)
            time.sleep(pause)
        return samples


class Target:
    """A port to put load on. Its 16 connections share `doors`, each a path and a token."""

    def __init__(self, name, unit, port, doors, sessions=True, tool="echo", address="127.0.0.1"):
        self.figure = Figure(name, unit)
        self.port = port
        self.env = {"ECHO_TOOL": tool, "PLAIN_HOST": address}
        self.connections = []
        for path, token in itertools.islice(itertools.cycle(doors), 16):
            session = sessions and McpClient(Api(port, token, address), path).session_id
            self.connections += [path, token, session or "-"]
        self.tails = []

    def load(self, seconds):
        output = run([LOAD, self.port, seconds, *self.connections], env=self.env).stdout
        return [float(word) for word in output.split()]

    def sample(self, seconds):
        rate, _, tail_us = self.load(seconds)
        self.figure.samples.append(rate)
        self.tails.append(tail_us / 1000)
        self.figure.tail = f"p99 {plain(statistics.median(self.tails))} ms"


def compare_rates(targets, rounds=7, seconds=0.7):
    """Takes turns, so that a slow minute on the host costs each the same."""
    for target in targets:
        target.load(seconds / 2)
    for _ in range(rounds):
        for target in targets:
            target.sample(seconds)
    return [target.figure for target in targets]
