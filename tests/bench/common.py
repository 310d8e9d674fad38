"""What the benchmarks share: results, a daemon set up as users run it, and timed clients."""

import contextlib
import http.client
import itertools
import json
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
    """A ratio of two figures, or a figure by itself, and the bound that it should keep."""

    work: str
    ours: Figure
    peer: Figure = None
    at_least: float = None
    at_most: float = None
    inverted: bool = False  # the ratio is the peer's over ours: "so many times faster"

    @property
    def value(self):
        ratio = self.ours.median / (self.peer.median if self.peer else 1)
        return 1 / ratio if self.inverted else ratio

    @property
    def margin(self):
        """1 on the target, and more when better."""
        return self.value / self.at_least if self.at_least else self.at_most / self.value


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
def serving(**settings):
    daemon = Daemon(**settings)
    try:
        yield daemon.start()
    finally:
        daemon.close()


def call_token(daemon, workspace="default"):
    return daemon.cli("token", "create", "--workspace", workspace).stdout.strip()


class Launcher:
    """Creates instances over one open connection, as a control plane does."""

    def __init__(self, daemon):
        self.connection = http.client.HTTPConnection("127.0.0.1", daemon.port)
        self.headers = {
            "Authorization": f"Bearer {daemon.token}",
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
        }

    def send(self, method, path, body, expect):
        self.connection.request(method, path, body, self.headers)
        response = self.connection.getresponse()
        text = response.read()
        assert response.status == expect, f"{method} {path}: {response.status}: {text}"
        return text

    def create(self, spec, workspace="default"):
        name = f"bench-{next(numbers)}"
        body = {"instance_id": name, "name": name, "workspace_id": workspace, "json_spec": spec}
        self.send("POST", "/instances", json.dumps(body).encode(), 201)
        return name

    def delete(self, name):
        self.send("DELETE", f"/instances/{name}", None, 200)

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
    """An endpoint to put load on, with its 16 connections' sessions."""

    def __init__(self, name, unit, port, path, token="none", sessions=16):
        self.figure = Figure(name, unit)
        self.argv = [LOAD, port, path, token]
        ids = [McpClient(Api(port, token), path).session_id for _ in range(sessions)]
        self.sessions = list(itertools.islice(itertools.cycle(ids or [None]), 16))
        self.tails = []

    def load(self, seconds):
        sessions = [session or "-" for session in self.sessions]
        return [float(word) for word in run([*self.argv, seconds, *sessions]).stdout.split()]

    def sample(self):
        rate, _, tail_us = self.load(2)
        self.figure.samples.append(rate)
        self.tails.append(tail_us / 1000)
        self.figure.tail = f"p99 {plain(statistics.median(self.tails))} ms"


def compare_rates(targets, rounds=5):
    """Takes turns, so that a slow minute on the host costs each the same."""
    for target in targets:
        target.load(1)
    for _ in range(rounds):
        for target in targets:
            target.sample()
    return [target.figure for target in targets]
