"""With Nomad in charge: a drain, a loss, and its own servers' outage."""

import json
import re
import subprocess

import pytest

from harness import FIXTURES, Process, example_spec, node_image, shell_spec, wait_for
from harness.apis import set_secret
from harness.fleet import Fleet
from harness.images import image_spec
from harness.registry import MockRegistry
from helpers import echo, make_token, refusal, servers, sh, steady, with_volume

REGISTRY_PORT = 5000


@pytest.fixture(scope="module")
def fleet():
    fleet = Fleet(BULKHEAD_INSECURE_REGISTRIES=f"localhost:{REGISTRY_PORT}",
                  BULKHEAD_REGISTRIES=f"localhost:{REGISTRY_PORT}")
    try:
        yield fleet.start().start_nomad()
    finally:
        fleet.close()


@pytest.fixture
def memory_image(fleet):
    registry = MockRegistry(port=REGISTRY_PORT)
    for member in fleet.hosts:
        member.machine.relay(REGISTRY_PORT)
    yield registry.push("memory", node_image.build("server-memory"))
    registry.close()


def test_a_drain_fails_no_call(fleet, memory_image):
    spec = image_spec(memory_image, environment={"MEMORY_FILE_PATH": "/home/node/memory.jsonl"})
    fleet.a.create(spec, "memory", "acme")
    fleet.a.create(with_volume(), "files", "acme")
    token = make_token(fleet.a, "acme")["token"]
    sessions = [member.connect("files", token) for member in fleet.hosts]
    sums = sh(sessions[0], "head -c 20000000 /dev/urandom >/data/noise; md5sum /data/noise")
    drained = fleet.owner("acme")

    client = Process(["node", FIXTURES / "roaming_client.mjs", "/mcp/memory/mcp",
                      *(member.url for member in fleet.hosts)],
                     env={"TOKEN": token}, stdin=subprocess.PIPE)
    client.wait_output("added 5\n")
    with steady(*(lambda session=session: sh(session, "echo >>/data/calls")
                  for session in sessions)) as calls:
        fleet.nomad("node", "drain", "-enable", "-yes", fleet.node_id(drained))
        wait_for(lambda: fleet.owner("acme") is not drained, "the move")
        added = client.stderr().count("added")
        client.wait_output(f"added {added + 5}\n")
    client.popen.stdin.close()

    assert client.wait() == 0
    outcome = json.loads(client.stdout())
    assert outcome["sameSession"] and outcome["kept"] == outcome["added"]
    assert sh(sessions[1], "md5sum /data/noise") == sums
    assert sh(sessions[2], "wc -l </data/calls") == f"{sum(calls)}\n"
    # It may have had a second cell, which counts as held for some seconds after its task's end.
    wait_for(lambda: (drained.name, 0, 0) in [(row["name"], row["cells"], row["workspaces"])
                                              for row in fleet.status()["hosts"]], "the drain")
    assert servers(drained) == 0
    fleet.settle()
    fleet.nomad("node", "eligibility", "-enable", fleet.node_id(drained))
    fleet.a.cli("workspace", "rm", "acme")


def test_a_killed_hosts_servers_answer_from_another(fleet):
    set_secret(fleet.a, "shop", "KEY", "sesame-1234")
    fleet.a.create(shell_spec(environment={"KEY": "${secret:KEY}"}), "plain", "shop")
    fleet.a.create(with_volume(), "stock", "shop")
    token = make_token(fleet.a, "shop")["token"]
    sums = sh(fleet.a.connect("stock"), "head -c 3000000 /dev/urandom >/data/x; md5sum /data/x")
    lost = fleet.owner("shop")
    through = fleet.others(lost)[0]

    lost.power_off()
    wait_for(lambda: fleet.owner("shop") is not lost, "another host to take over")
    assert sh(through.connect("plain", token), "echo $KEY") == "sesame-1234\n"
    assert f"waits for host {lost.name}" in str(refusal(through, "stock", token))
    taker = fleet.owner("shop")
    wait_for(lambda: "fleet_workspaces_waiting 1" in taker.api.get("/metrics").text)

    lost.power_on()
    wait_for(lambda: refusal(through, "stock", token) is None, "the volume")
    assert sh(lost.connect("stock", token), "md5sum /data/x") == sums
    fleet.settle()


def test_another_job_cannot_read_a_cells_key(fleet):
    job = fleet.a.cli("fleet", "job", "c1", "--socket", "${meta.socket}").stdout
    fleet.nomad("job", "run", "-detach", "-", input=job.replace('job "bulkhead"', 'job "rival"'))
    wait_for(lambda: re.search("Missing: nomad.var|Template failed",
                               json.dumps(fleet.ask_nomad("job/rival/allocations"))), "a refusal")
    assert {cell["job"] for cell in fleet.status()["cells"]} == {"default/bulkhead"}
    fleet.nomad("job", "stop", "-detach", "-purge", "rival")


def test_without_nomads_servers_calls_and_wakes_go_on(fleet):
    sleeper = fleet.a.create(example_spec(idle_timeout="1s"), "sleeper", "quiet")
    fleet.server.kill()
    for member in fleet.hosts:
        wait_for(lambda: sleeper.get()["state"] == "sleeping", "its sleep")
        echo(member.connect("sleeper"))
    echo(fleet.b.create(workspace="made-meanwhile").mcp)
    fleet.server.start()
