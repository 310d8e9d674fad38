"""Hosts, Nomad and Postgres are killed and cut off at random, under changes, calls and moves."""

import contextlib
import http.client
import itertools
import os
import random
import signal
import threading
import time
from pathlib import Path

import pytest

from harness import McpError, example_spec, python_spec, wait_for
from harness.fleet import kill
from harness.host import SOURCE
from helpers import echo, sh

FAULTS = 100 if os.environ.get("BULKHEAD_TEST_LONG") else 9
SEEDS = range(int(os.environ.get("BULKHEAD_TEST_SEEDS", "1")))
WORKSPACES = ("w0", "w1", "w2")
PATIENCE = 5  # seconds; after that a request's outcome is unknown
UNKNOWN = (OSError, McpError, http.client.HTTPException)


def marked(name, **fields):
    """A shell server that can be found by its arguments."""
    return python_spec(SOURCE / "tests/fixtures/shell_server.py", f"mark:{name}:", **fields)


def has_mark(pid, name):
    with contextlib.suppress(OSError):
        return f"mark:{name}:".encode() in Path(f"/proc/{pid}/cmdline").read_bytes()


def hosts_running(fleet, name):
    """Those that ran it at one and the same time: each process is looked at again afterwards."""
    found = []
    for member in fleet.hosts:
        with contextlib.suppress(OSError):
            found += [(member, pid) for pid in member.pids() if has_mark(pid, name)]
    return {member.name for member, pid in found if has_mark(pid, name)}


def whole_listing(member, kind):
    """Nomad may still be replacing the tasks that it had given up on, and so moving cells."""
    def read():
        listing = member.api.get(f"/{kind}", expect=200).json
        return not listing.keys() & {"moving_workspaces", "unreachable_hosts"} and listing

    return wait_for(read, f"all {kind} through {member}")[kind]


class Load:
    """Streams of changes and calls, and what has been acknowledged of them."""

    def __init__(self, fleet, seed):
        self.fleet, self.seed = fleet, seed
        self.exists = {}  # by path; a path whose last change has no known outcome is left out
        self.tokens = {}  # by secret: whether it holds
        self.lines = {workspace: [] for workspace in WORKSPACES}
        self.twins, self.crashes = [], []
        self.over = threading.Event()
        steps = [self.change_secret, self.change_instance, self.change_token, self.watch_volumes]
        steps += [lambda dice, n, w=workspace: self.append(dice, n, w) for workspace in WORKSPACES]
        self.threads = [threading.Thread(target=self.repeat, args=step)
                        for step in enumerate(steps)]

    def repeat(self, index, step):
        dice = random.Random(f"{self.seed}/{index}")
        for number in itertools.count():
            if self.over.wait(0.1):
                return
            try:
                step(dice, number)
            except UNKNOWN:
                pass
            except Exception as error:
                self.crashes.append(error)

    def request(self, dice, method, path, body=None):
        return dice.choice(self.fleet.hosts).api.request(method, path, body, timeout=PATIENCE)

    def make_or_delete(self, dice, kind, new_path, body):
        known = [path for path, exists in self.exists.copy().items() if exists and kind in path]
        deleting = len(known) > 5
        path = dice.choice(known) if deleting else new_path
        self.exists.pop(path, None)
        reply = self.request(dice, *(("DELETE", path) if deleting else ("PUT", path, body)))
        if reply.status < 300:
            self.exists[path] = not deleting

    def change_secret(self, dice, number):
        path = f"/workspaces/{dice.choice(WORKSPACES)}/secrets/S{number}"
        self.make_or_delete(dice, "/secrets/", path, {"value": "a secret value"})

    def change_instance(self, dice, number):
        body = {"name": f"n{number}", "workspace_id": dice.choice(WORKSPACES),
                "json_spec": example_spec()}
        self.make_or_delete(dice, "/instances/", f"/instances/n{number}", body)

    def change_token(self, dice, number):
        owner = {"workspace_id": dice.choice(WORKSPACES)} if number % 2 else {"user": f"u{number}"}
        made = self.request(dice, "POST", "/tokens", owner)
        if made.status != 201:
            return
        if dice.random() < 0.1:
            self.tokens[made.json["token"]] = True
        elif self.request(dice, "DELETE", f"/tokens/{made.json['id']}").status == 200:
            self.tokens[made.json["token"]] = False

    def append(self, dice, number, workspace):
        session = dice.choice(self.fleet.hosts).connect(f"{workspace}-files", initialize=False)
        session.initialize(timeout=PATIENCE)
        session.text("sh", {"script": f"echo {number} >>/data/lines"}, timeout=PATIENCE)
        self.lines[workspace].append(number)
        session.api.delete(session.path, headers=session.headers(), timeout=PATIENCE)

    def watch_volumes(self, dice, number):
        for workspace in WORKSPACES:
            if len(running := hosts_running(self.fleet, f"{workspace}-files")) > 1:
                self.twins.append((workspace, running))

    def __enter__(self):
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self.over.set()
        for thread in self.threads:
            thread.join()


@contextlib.contextmanager
def power_cut(fleet, member, dice):
    member.power_off()
    yield
    member.power_on()


@contextlib.contextmanager
def daemon_crash(fleet, member, dice):
    kill(member.process)
    yield
    member.start()


@contextlib.contextmanager
def manager_crash(fleet, member, dice):
    for pid in member.pids("manager"):
        os.kill(pid, signal.SIGKILL)
    yield


@contextlib.contextmanager
def partition(fleet, member, dice):
    machines = [fleet.database.machine, fleet.nomad_machine]
    machines += [other.machine for other in fleet.others(member)]
    member.machine.cut_off(*dice.sample(machines, dice.choice([1, 2, 3, 4, 4])))
    yield
    member.machine.cut_off()


@contextlib.contextmanager
def postgres_crash(fleet, member, dice):
    fleet.database.kill()
    yield
    fleet.database.start()


@contextlib.contextmanager
def postgres_partition(fleet, member, dice):
    fleet.database.machine.cut_off(*(other.machine for other in fleet.hosts))
    yield
    fleet.database.machine.cut_off()


@contextlib.contextmanager
def nomad_crash(fleet, member, dice):
    fleet.server.kill()
    yield
    fleet.server.start()


@contextlib.contextmanager
def nomad_partition(fleet, member, dice):
    fleet.nomad_machine.cut_off(*(other.machine for other in fleet.hosts))
    yield
    fleet.nomad_machine.cut_off()


KINDS = [power_cut, partition, postgres_crash, daemon_crash, nomad_crash, manager_crash,
         postgres_partition, partition, nomad_partition, power_cut]


@pytest.mark.timeout(300 + 30 * FAULTS)
@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_that_was_acknowledged_is_lost(make_fleet, seed):
    dice = random.Random(seed)
    fleet = make_fleet(BULKHEAD_MAX_SESSIONS=10000, MAX_CONTAINERS=500).start().start_nomad()
    for workspace in WORKSPACES:
        name = f"{workspace}-files"
        volumes = [{"name": "data", "target": "/data"}]
        fleet.a.create(marked(name, volumes=volumes, sessions="shared"), name, workspace)
        fleet.a.create(marked(f"{workspace}-plain"), f"{workspace}-plain", workspace)
        sh(fleet.a.connect(name), "head -c 8000000 /dev/urandom >/data/ballast; touch /data/lines")

    with Load(fleet, seed) as load:
        for kind in itertools.islice(itertools.cycle(KINDS), FAULTS):
            member = dice.choice(fleet.hosts)
            moves = [(workspace, dice.choice(fleet.cells)) for workspace in WORKSPACES]
            lead, length, rest = dice.uniform(0, 0.3), dice.uniform(0, 7), dice.uniform(0, 3)
            for workspace, cell in moves:
                with contextlib.suppress(*UNKNOWN):
                    member.api.put(f"/fleet/moves/{workspace}", {"cell": cell}, timeout=0.2)
            # These pauses are the test's input, and no guess at how long anything takes.
            time.sleep(lead)
            print(f"{time.strftime('%X')} {kind.__name__} of {member} for {length:.1f} s")
            with kind(fleet, member, dice):
                time.sleep(length)
            time.sleep(rest)
    fleet.settle(timeout=180)

    assert not load.crashes and not load.twins
    print(f"acknowledged: {len(load.exists)} changes, {len(load.tokens)} tokens, "
          f"{sum(map(len, load.lines.values()))} calls")
    assert all(load.lines.values()) and {*load.exists.values()} == {True, False} and load.tokens
    wait_for(lambda: all(len(hosts_running(fleet, f"{workspace}-{kind}")) == 1
                         for workspace in WORKSPACES for kind in ("files", "plain")),
             "each instance to run on one host")
    for workspace, acknowledged in load.lines.items():
        kept = [*map(int, sh(fleet.b.connect(f"{workspace}-files"), "cat /data/lines").split())]
        assert set(acknowledged) <= set(kept) and len(kept) == len(set(kept))

    for member in fleet.hosts:
        instances = [row["instance_id"] for row in whole_listing(member, "instances")]
        secrets = whole_listing(member, "secrets")
        found = {f"/instances/{name}" for name in instances}
        found |= {f"/workspaces/{row['workspace_id']}/secrets/{row['name']}" for row in secrets}
        assert len(instances) == len(set(instances))
        assert {path: path in found for path in load.exists} == load.exists
        for secret, holds in load.tokens.items():
            member.api.with_token(secret).get("/me", expect=200 if holds else 401)
    for name in instances:
        if name.startswith("n"):
            echo(dice.choice(fleet.hosts).connect(name))
    assert int(fleet.database.value("SELECT count(*) FROM bulkhead.rows WHERE kind = 'instance'")
               ) == len(instances)
