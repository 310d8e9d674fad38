"""A fleet beside a single host. All are reached over the same bridge, and sync what they store."""

import contextlib
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

from common import POLICY, Figure, Launcher, Result, Target, call_token, compare_rates
from harness import McpError, example_spec, node_image, wait_for
from harness.apis import set_secret
from harness.fleet import PORT, Fleet
from harness.images import image_spec
from harness.registry import MockRegistry
from neighbour import Latencies, repeat

SINGLE = "A single host"
REGISTRY_PORT = 5000


def since(began):
    return (time.perf_counter() - began) * 1000


def make_fleet(**options):
    return contextlib.closing(Fleet(durable=True, WARM_POOL_SIZE=None, **options))


@contextlib.contextmanager
def two_and_one(**settings):
    """Host a holds the only cell, b none, and c is in no fleet."""
    with make_fleet(cells=["c1"], **settings) as fleet:
        for member in (fleet.a.join(), fleet.b.join(), fleet.c):
            member.start()
        fleet.a.hold("c1")
        yield fleet


def calls():
    with two_and_one() as fleet:
        doors = {member: [(member.create(example_spec(**POLICY)).path, call_token(member))]
                 for member in (fleet.a, fleet.c)}
        owner, other, single = compare_rates([
            Target(name, "calls/s", PORT, doors[served], address=member.api.address)
            for name, member, served in (("The owner", fleet.a, fleet.a), ("", fleet.b, fleet.a),
                                         (SINGLE, fleet.c, fleet.c))], rounds=15)
    yield Result("Calls on the owner", owner, single, at_least=0.95)
    yield Result("Forwarded calls, with both hosts on the same CPUs", other, owner, at_least=0.5)


@contextlib.contextmanager
def on_cpu(index):
    """What is started meanwhile has that CPU alone."""
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [sorted(cpus)[index]])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cpus)


def calls_apart():
    with make_fleet(cells=["c1"]) as fleet:
        for index, member in enumerate((fleet.a, fleet.b)):
            with on_cpu(index):
                member.join().start()
        fleet.a.hold("c1")
        doors = [(fleet.a.create(example_spec(**POLICY)).path, call_token(fleet.a))]
        with on_cpu(1):
            owner, other = compare_rates([
                Target("The owner", "calls/s", PORT, doors, address=member.api.address)
                for member in (fleet.a, fleet.b)], rounds=15)
    yield Result("Forwarded calls, with a CPU for each host", other, owner, at_least=0.5)


def wakes():
    figures = Figure("", "ms"), Figure(SINGLE, "ms")
    with two_and_one() as fleet:
        sleepers = [member.create(example_spec(idle_timeout="100ms"))
                    for member in (fleet.a, fleet.c)]
        for _ in range(100):
            for figure, sleeper in zip(figures, sleepers):
                sleeper.mcp.tools()
                wait_for(lambda: all(each.get()["state"] == "sleeping" for each in sleepers))
                time.sleep(0.05)
                began = time.perf_counter()
                assert sleeper.mcp.text("add", {"a": 1, "b": 2}) == "3"
                figure.samples.append(since(began))
    yield Result("Wakes on the owner, as a speed", *figures, at_least=0.95, inverted=True)


def launch():
    figures = Figure("", "ms"), Figure(SINGLE, "ms")
    with two_and_one() as fleet:
        launchers = Launcher(fleet.a), Launcher(fleet.c)
        for _ in range(100):
            for figure, launcher in zip(figures, launchers):
                figure.samples += launcher.time_launches(example_spec(**POLICY), 1)
    yield Result("Launch to first reply", *figures, at_most=2)


def answers(member, instance_id, tool):
    with contextlib.suppress(McpError):
        return member.connect(instance_id).call(tool)


def fill(member):
    """Returns the last instance of each workspace."""
    launcher, spec = Launcher(member), example_spec(idle_timeout="1ms")
    lasts = [[launcher.create(spec, f"team-{team}") for _ in range(100)][-1] for team in range(10)]
    wait_for(lambda: not member.pids("hello-mcp"), "their sleep")
    return lasts


def take_up():
    figures = Figure("", "ms"), Figure(SINGLE + "'s start", "ms"), Figure("", "ms")

    def time_until_served(figure, member, instances, began):
        for instance_id in instances:
            while not answers(member, instance_id, "whoami"):
                time.sleep(0.002)
        figure.samples.append(since(began))

    def take(member, figure):
        began = time.perf_counter()
        member.hold("c1", wait=False)
        while {row["host"] for row in fleet.status(member)["workspaces"]} != {member.name}:
            time.sleep(0.01)
        time_until_served(figure, member, in_fleet, began)
        fleet.settle()

    with two_and_one(MAX_CONTAINERS=1000) as fleet:
        in_fleet, alone = fill(fleet.a), fill(fleet.c)
        for _ in range(5):
            fleet.c.stop()
            began = time.perf_counter()
            fleet.c.spawn()
            while not fleet.c.answers():
                time.sleep(0.002)
            time_until_served(figures[1], fleet.c, alone, began)

            fleet.a.power_off()
            wait_for(lambda: fleet.status()["hosts"][0]["state"] == "silent", "its loss")
            take(fleet.b, figures[0])
            fleet.a.power_on()
            time.sleep(5)  # it sets its files aside
            take(fleet.a, figures[2])
    yield Result("Taking up a lost host's cell of 1,000 sleepers", *figures[:2], at_most=2)
    yield Result("Having it handed over, with its files", figures[2], figures[1])


def replaced_at(fleet, cell, lost):
    """When Nomad started the cell's newest task, or None until its client has reported that."""
    newest = max((row for row in fleet.ask_nomad("job/bulkhead/allocations")
                  if row["TaskGroup"] == cell), key=lambda row: row["CreateIndex"])
    assert newest["NodeName"] != lost.name
    text = newest["TaskStates"] and newest["TaskStates"]["hold"]["StartedAt"]
    return text and datetime.fromisoformat(text).timestamp()


def loss():
    ours, allowed = Figure("", "ms"), Figure("Nomad's time and two starts", "ms")
    name = f"localhost:{REGISTRY_PORT}"
    with make_fleet(BULKHEAD_INSECURE_REGISTRIES=name, BULKHEAD_REGISTRIES=name) as fleet, \
            contextlib.closing(MockRegistry(port=REGISTRY_PORT)) as registry:
        fleet.start().start_nomad()
        image = registry.push("memory", node_image.build("server-memory"))
        for member in fleet.hosts:
            member.machine.relay(REGISTRY_PORT)
            member.cli("image", "pull", image)
        fleet.a.create(image_spec(image), "memory", "acme")
        for _ in range(5):
            lost, cell = fleet.owner("acme"), fleet.placement("acme")["cell"]
            through = fleet.others(lost)[0]
            launcher = Launcher(lost)
            instance_id, start_ms = launcher.launch(image_spec(image), "acme")
            launcher.delete(instance_id)

            began = time.time()
            lost.power_off()
            while not answers(through, "memory", "read_graph"):
                time.sleep(0.01)
            ours.samples.append((time.time() - began) * 1000)
            replaced = wait_for(lambda: replaced_at(fleet, cell, lost))
            allowed.samples.append((replaced - began) * 1000 + 2 * start_ms)
            lost.power_on()
            wait_for(lambda: all(node["Status"] == "ready" for node in fleet.ask_nomad("nodes")))
            fleet.settle()
    yield Result("A lost host's server answers again", ours, allowed, at_most=1)


def neighbours():
    """A token that comes and goes takes Postgres's lock twice, and is news to every host twice."""
    def time_changes(member, latencies, goes_on):
        while goes_on(len(latencies.samples_ms)):
            began = time.perf_counter()
            member.api.post("/tokens", {"workspace_id": f"beside-{member.name}"}, expect=201)
            latencies.samples_ms.append(since(began))
            time.sleep(0.01)

    def flood():
        api.delete(f"/tokens/{api.post('/tokens', {}, expect=201).json['id']}", expect=200)

    with make_fleet() as fleet, ThreadPoolExecutor(1) as pool:
        fleet.start().hold_by_hand()
        for workspace, member in (("loud", fleet.a), ("beside-a", fleet.a), ("beside-b", fleet.b)):
            set_secret(member, workspace, "KEY", "the-first-value")
            fleet.put(workspace, member)
        api = fleet.a.api.with_token(fleet.a.api.post(
            "/tokens", {"workspace_id": "loud", "role": "manage"}, expect=201).json["token"])
        for member, where in ((fleet.a, "its host"), (fleet.b, "another host")):
            quiet, loaded = Latencies(), Latencies()
            time_changes(member, quiet, lambda count: count < 200)
            burst = pool.submit(repeat, [flood] * 32, 5)
            time_changes(member, loaded, lambda count: not burst.done())
            burst.result()
            yield Result(f"A change beside a tenant's flood of them, on {where}",
                         loaded.figure(""), quiet.figure("quiet"))


def cpu_ms(process):
    return int((process.cgroup.path / "cpu.stat").read_text().split()[1]) / 1000


def task_memory_mb(fleet):
    """Of all that the clients have started."""
    pids = [pid for member in fleet.hosts for pid in member.agent.process.cgroup.pids()
            if pid != member.agent.process.pid]
    return sum(int(re.search(r"Pss_Anon: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1])
               for pid in pids) / 1024 / len(fleet.cells)


def costs():
    """What docs/fleet.md multiplies."""
    seconds, count = 20, 300
    with make_fleet() as fleet:
        fleet.start().start_nomad()
        servers = {"Postgres": fleet.database.process, "Nomad's server": fleet.server.process}
        time.sleep(5)
        before = {name: cpu_ms(process) for name, process in servers.items()}
        time.sleep(seconds)
        for name, process in servers.items():
            share = (cpu_ms(process) - before[name]) / seconds / len(fleet.hosts)
            yield Result(f"CPU time of {name}, for each idle host", Figure("", "ms/s", [share]))
        yield Result("Memory for each cell's task", Figure("", "MB", [task_memory_mb(fleet)]))

        def change(member):
            for number in range(count):
                set_secret(member, member.name, "KEY", f"value-number-{number}")

        for member in fleet.hosts:
            set_secret(member, member.name, "KEY", "the-first-value")
            fleet.put(member.name, member)
        began = time.perf_counter()
        with ThreadPoolExecutor() as pool:
            list(pool.map(change, fleet.hosts))
        rate = count * len(fleet.hosts) / since(began) * 1000
        yield Result("Acknowledged changes, through all three hosts",
                     Figure("", "a second", [rate]))

        def stored():
            return int(fleet.database.value(
                "SELECT (SELECT sum(pg_column_size(r)) FROM bulkhead.rows r) + "
                "(SELECT sum(pg_column_size(d)) FROM bulkhead.directory d)"))

        launcher, size = Launcher(fleet.a), stored()
        for _ in range(count):
            launcher.create(example_spec(idle_timeout="1ms"), "a")
        yield Result("Stored for each instance", Figure("", "bytes", [(stored() - size) / count]))
