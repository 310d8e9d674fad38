"""The gateway as a relay and as a process: streams, limits, proxies, authorities and restarts."""

import base64
import json
import os
import signal
import socket
import ssl
import struct
import subprocess
from pathlib import Path

import pytest

from harness import wait_for
from harness.outside import OTHER_PUBLIC, PRIVATE, PUBLIC, Proxy, echo, greet
from harness.people import Person
from test_network import RESET, UNRESOLVED, python, wait_note

HOLD = """
import os, socket, sys, time
held = []
for _ in range(int(sys.argv[3])):
    try:
        connection = socket.create_connection((sys.argv[1], int(sys.argv[2])))
        connection.sendall(b"x")
        held += [connection] if connection.recv(1) else []
    except ConnectionError:
        pass
print(len(held), flush=True)
if os.fork() == 0:
    os.closerange(0, 3)
    time.sleep(1000)
"""


@pytest.fixture(scope="module")
def daemon(outside, dial, make_module_daemon):
    return make_module_daemon(BULKHEAD_HOST_MOUNTS=dial.directory, BULKHEAD_EGRESS_CONNECTIONS=24)


@pytest.fixture(scope="module")
def mirror(outside):
    return outside.serve(PUBLIC, echo)


def counting_echo(open_now):
    def handle(connection):
        open_now.add(connection)
        try:
            echo(connection)
        finally:
            open_now.discard(connection)

    return handle


def test_streams_arrive_whole_and_half_closes_pass(daemon, dial, mirror):
    script = """
import os, socket, sys, threading
data, intact = os.urandom(4 << 20), []
def exchange():
    with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as s:
        threading.Thread(target=lambda: (s.sendall(data), s.shutdown(socket.SHUT_WR))).start()
        intact.append(s.makefile("rb").read() == data)
threads = [threading.Thread(target=exchange) for _ in range(20)]
[t.start() for t in threads], [t.join() for t in threads]
print(intact.count(True))
"""
    instance = daemon.create(dial.spec(), workspace="streams")
    assert python(instance, script, PUBLIC, mirror.port) == "20"


@pytest.mark.parametrize("ending", ["end", "reset"])
def test_a_reset_is_not_taken_for_the_end(daemon, outside, dial, ending):
    def handle(connection):
        connection.sendall(b"first words")
        connection.recv(1)
        if ending == "reset":
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.close()

    script = """
import socket, sys
with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as s:
    print(s.recv(100).decode())
    s.send(b"x")
    try:
        print(s.recv(100) or "end")
    except ConnectionResetError:
        print("reset")
"""
    server = outside.serve(PUBLIC, handle)
    instance = daemon.create(dial.spec())
    assert python(instance, script, PUBLIC, server.port) == f"first words\n{ending}"


def test_a_reader_that_stalls_stops_the_sender(daemon, outside, dial):
    sent = []

    def flood(connection):
        connection.settimeout(1)
        total = 0
        try:
            while total < 1 << 30:
                total += connection.send(bytes(1 << 20))
        finally:
            sent.append(total)

    server = outside.serve(PUBLIC, flood)
    assert python(daemon.create(dial.spec()), HOLD, PUBLIC, server.port, 1) == "1"
    assert 0 < wait_for(lambda: sent)[0] < 80 << 20


def test_connections_are_capped_for_each_workspace(daemon, outside, dial):
    open_now = set()
    server = outside.serve(PUBLIC, counting_echo(open_now))
    greedy, sibling = (daemon.create(dial.spec(), workspace="greedy") for _ in range(2))
    assert python(greedy, HOLD, PUBLIC, server.port, 30) == "24"
    assert dial(sibling, PUBLIC, server.port) == RESET
    wait_note(sibling, "BULKHEAD_EGRESS_CONNECTIONS")
    assert dial(daemon.create(dial.spec(), workspace="modest"), PUBLIC, server.port)[:3] == "GET"

    greedy.delete()
    wait_for(lambda: not open_now, "the connections to end with their sandbox")
    assert dial(sibling, PUBLIC, server.port)[:3] == "GET"


def test_each_person_draws_on_the_connections_of_the_workspace(daemon, outside, dial):
    open_now = set()
    server = outside.serve(PUBLIC, counting_echo(open_now))
    people = [Person(daemon, name) for name in ("first", "second")]
    daemon.api.put("/workspaces/team", {"members": [f"user:{p.name}" for p in people]}, expect=200)
    instance = daemon.create(dial.spec(per_user=True), workspace="team")
    first, second = (person.own(instance) for person in people)

    assert python(first, HOLD, PUBLIC, server.port, 20) == "20"
    assert python(second, HOLD, PUBLIC, server.port, 20) == "4"
    assert dial(instance, PUBLIC, server.port) == RESET
    daemon.cli("user", "rm", "first")
    wait_for(lambda: len(open_now) == 4, "the connections to end with their sandbox")
    assert python(second, HOLD, PUBLIC, server.port, 30) == "20"
    instance.delete()


def test_new_connections_are_paced_for_each_workspace(daemon, outside, dial):
    target = (PUBLIC, outside.serve(PUBLIC, greet("hello")).port)
    hasty = daemon.create(dial.spec(), workspace="hasty")
    assert dial.many(hasty, [target] * 240) == ["hello"] * 240
    wait_for(lambda: RESET in dial.many(hasty, [target] * 40))
    wait_note(hasty, "may open 240 connections a minute")
    assert dial(daemon.create(dial.spec(), workspace="patient"), *target) == "hello"
    wait_for(lambda: dial(hasty, *target) == "hello")


def test_a_connection_counts_until_its_last_bytes_are_delivered(daemon, outside, dial):
    script = """
import socket, sys
def open_one():
    s = socket.socket()
    s.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    try:
        s.connect((sys.argv[1], int(sys.argv[2])))
        s.shutdown(socket.SHUT_WR)
        return s.recv(1, socket.MSG_PEEK) and s
    except OSError:
        return None
held = [s for s in (open_one() for _ in range(30)) if s]
print(len(held), len(held[0].makefile("rb").read()))
"""
    server = outside.serve(PUBLIC, lambda connection: connection.sendall(bytes(20000)))
    instance = daemon.create(dial.spec(), workspace="hoarder")
    assert python(instance, script, PUBLIC, server.port) == "24 20000"
    wait_for(lambda: python(instance, HOLD, PUBLIC, server.port, 1) == "1")


def test_a_withdrawn_grant_ends_its_connections_and_no_others(daemon, outside, dial):
    private_open, public_open = set(), set()
    private = outside.serve(PRIVATE, counting_echo(private_open))
    public = outside.serve(PUBLIC, counting_echo(public_open))
    daemon.cli("workspace", "set", "shrinking", "--egress", f"public,{PRIVATE}")
    instance = daemon.create(dial.spec(), workspace="shrinking")
    assert python(instance, HOLD, PRIVATE, private.port, 1) == "1"
    # Nothing listens on this name's public address, so the gateway dials its private one.
    outside.dns.records["both.test"] = [OTHER_PUBLIC, PRIVATE]
    instance.sh("getent hosts both.test")
    assert python(instance, HOLD, OTHER_PUBLIC, private.port, 1) == "1"
    assert python(instance, HOLD, PUBLIC, public.port, 1) == "1"

    daemon.cli("workspace", "set", "shrinking", "--egress", "public")
    wait_for(lambda: not private_open)
    wait_note(instance, f"{PRIVATE}:{private.port}: its grant was withdrawn")
    assert len(public_open) == 1


def test_a_flood_of_denials_is_counted_but_not_all_logged(daemon, dial, mirror):
    instance = daemon.create(dial.spec(egress="none"), workspace="flood")
    assert dial.many(instance, [(PUBLIC, mirror.port)] * 400) == [RESET] * 400
    metric = 'bulkhead_egress_denials_total{workspace="flood"} 400'
    wait_for(lambda: metric in daemon.api.get("/metrics").text, metric)
    log = daemon.cli("logs", instance.id).stdout
    assert 100 <= log.count(f"denied: {PUBLIC}") < 200 and "more, too fast" in log


def test_each_connection_is_audited(daemon, outside, dial):
    server = outside.serve(PUBLIC, greet("audited"), name="audited.test")
    instance = daemon.create(dial.spec(egress=["audited.test"]))
    dial.many(instance, [("audited.test", server.port), (OTHER_PUBLIC, server.port)])

    def connections():
        records = json.loads(daemon.cli("audit", "--json").stdout)
        return [(r.get("host"), r["address"], r["outcome"]) for r in records
                if r.get("instance") == instance.id and r.get("port") == server.port]

    expected = [("audited.test", PUBLIC, "allowed"), (None, OTHER_PUBLIC, "denied")]
    wait_for(lambda: connections() == expected)


def test_a_new_gateway_carries_on_with_the_same_policy(outside, dial, make_daemon):
    allowed = outside.serve(PUBLIC, greet("allowed"), name="allowed.test")
    denied = outside.serve(OTHER_PUBLIC, greet("denied"))
    local = outside.serve("127.0.0.1", greet("local"))
    daemon = make_daemon(BULKHEAD_HOST_MOUNTS=dial.directory)
    daemon.cli("workspace", "set", "default", "--host-port", local.port)
    instance = daemon.create(dial.spec(egress=["allowed.test"]))
    targets = [("allowed.test", allowed.port), (OTHER_PUBLIC, denied.port),
               ("localhost", local.port)]

    for _ in range(2):
        assert dial.many(instance, targets) == ["allowed", RESET, "local"]
        (gateway,) = daemon.pids("gateway")
        os.kill(gateway, signal.SIGKILL)
        wait_for(lambda: gateway not in daemon.pids("gateway"))
    assert dial.many(instance, targets) == ["allowed", RESET, "local"]


def test_the_gateway_is_confined(outside, dial, mirror, make_daemon):
    daemon = make_daemon(BULKHEAD_HOST_MOUNTS=dial.directory, UNRELATED="marker")
    assert dial(daemon.create(dial.spec()), PUBLIC, mirror.port)[:3] == "GET"
    process = Path(f"/proc/{daemon.pids('gateway')[0]}")

    status = dict(line.split(":\t") for line in (process / "status").read_text().splitlines())
    assert (status["Seccomp"], status["NoNewPrivs"], int(status["CapPrm"], 16)) == ("2", "1", 0)
    environment = (process / "environ").read_text()
    assert "marker" not in environment and daemon.token not in environment
    assert int(status["Uid"].split()[0]) != daemon.state.stat().st_uid
    assert not [fd for fd in (process / "fd").iterdir() if daemon.state in fd.resolve().parents]


def test_without_a_uid_of_its_own_it_cannot_see_the_state(outside, dial, mirror, make_daemon):
    daemon = make_daemon(BULKHEAD_HOST_MOUNTS=dial.directory, BULKHEAD_SINGLE_USER=1)
    assert dial(daemon.create(dial.spec()), PUBLIC, mirror.port)[:3] == "GET"
    (gateway,), (manager,) = daemon.pids("gateway"), daemon.pids("manager")
    assert "state.db" in os.listdir(f"/proc/{manager}/root{daemon.state}")
    assert os.listdir(f"/proc/{gateway}/root{daemon.state}") == []


def test_behind_a_proxy_names_are_resolved_by_the_proxy(outside, dial, make_daemon):
    far = outside.serve(PUBLIC, greet("far"))
    near = outside.serve(PRIVATE, greet("near"), name="db.corp")
    proxy = Proxy("Basic " + base64.b64encode(b"me:p@ss").decode())
    proxy.routes = {name: (PUBLIC, far.port) for name in ("far.test:443", f"{OTHER_PUBLIC}:443")}
    port = outside.serve(PRIVATE, proxy, name="proxy.corp").port
    daemon = make_daemon(BULKHEAD_HOST_MOUNTS=dial.directory, NO_PROXY=".corp",
                         HTTPS_PROXY=f"http://me:p%40ss@proxy.corp:{port}",
                         BULKHEAD_EGRESS=f"public,db.corp:{near.port}")
    wide = daemon.create(dial.spec())
    tight = daemon.create(dial.spec(egress=["far.test:443"]))

    targets = {
        ("far.test", 443): ("far", "far"),
        ("far.test", 80): (RESET, RESET),
        (OTHER_PUBLIC, 443): ("far", RESET),
        ("db.corp", near.port): ("near", UNRESOLVED),
        ("proxy.corp", port): (RESET, UNRESOLVED),
    }
    answers = zip(dial.many(wide, targets), dial.many(tight, targets, "musl"))
    assert dict(zip(targets, answers)) == targets
    assert proxy.asked == ["far.test:443", "far.test:80", f"{OTHER_PUBLIC}:443", "far.test:443"]
    assert "far.test" not in outside.dns.asked
    wait_note(wide, "egress failed: far.test:80: the proxy answered 403")
    assert "p%40ss" not in daemon.log() + wide.sh("env").stdout


def test_a_proxy_that_cannot_be_used_stops_the_start(make_daemon):
    message = make_daemon(start=False, HTTPS_PROXY="socks5://me:secret@proxy.corp:1080").refusal()
    assert "HTTPS_PROXY" in message and "http://" in message and "secret" not in message


def test_the_hosts_own_authority_is_trusted(daemon, outside, dial, make_daemon, scratch):
    pem = scratch / "authority.pem"
    subprocess.run(["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes",
                    "-subj", "/CN=secure.test", "-addext", "subjectAltName=DNS:secure.test",
                    "-keyout", pem, "-out", pem], check=True, capture_output=True)
    pem.chmod(0o644)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)

    def handle(connection):
        with context.wrap_socket(connection, server_side=True) as secure:
            secure.sendall(b"trusted")

    script = """
import socket, ssl, sys
try:
    plain = socket.create_connection(("secure.test", int(sys.argv[1])))
    print(ssl.create_default_context().wrap_socket(plain, server_hostname="secure.test").recv(9))
except ssl.SSLCertVerificationError:
    print("unknown")
"""
    port = outside.serve(PUBLIC, handle, name="secure.test").port
    trusting = make_daemon(BULKHEAD_HOST_MOUNTS=dial.directory, NODE_EXTRA_CA_CERTS=pem)
    instance = trusting.create(dial.spec(read_only=True))
    assert python(instance, script, port) == "b'trusted'"
    assert python(daemon.create(dial.spec()), script, port) == "unknown"
    for_node = instance.sh('cat "$NODE_EXTRA_CA_CERTS"').stdout
    assert pem.read_text().split("BEGIN CERTIFICATE")[1] in for_node and "PRIVATE" not in for_node
