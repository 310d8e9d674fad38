"""What a fleet refuses, and how it goes on without its database."""

import signal
import socket
import ssl

import pytest

from harness import example_spec, wait_for
from harness.fleet import FLEET_PORT
from helpers import echo, make_token, refusal, servers, sh, with_volume


def foreign_identity(fleet):
    """A certificate for a host b, from another fleet's authority."""
    fleet.database.sql("CREATE DATABASE other;")
    ours = fleet.database.url
    fleet.database.url = ours.removesuffix("postgres") + "other"
    fleet.init("--host", "b", directory=fleet.keys / "other")
    fleet.database.url = ours
    return fleet.keys / "other/host-b.pem"


def ask_as_host(member, identity):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if identity:
        context.load_cert_chain(identity)
    with context.wrap_socket(socket.create_connection((member.machine.address, FLEET_PORT))) as tls:
        tls.sendall(b"GET /users HTTP/1.1\r\nBulkhead-Caller: admin=1&id=admin&name=fleet&user="
                    b"&groups=&expires=0\r\n\r\n")
        return tls.recv(12) or None


def test_a_wrong_certificate_is_refused(make_fleet):
    fleet = make_fleet().ignore_silence()
    fleet.a.join().start()
    foreign = foreign_identity(fleet)
    assert ask_as_host(fleet.a, fleet.keys / "host-b.pem") == b"HTTP/1.1 200"
    for identity in (foreign, None):
        with pytest.raises(OSError):
            assert ask_as_host(fleet.a, identity) is None
            raise ConnectionResetError

    fleet.b.join()
    for text, said in ((foreign.read_text(), "not from this fleet's authority"),
                       ((fleet.keys / "host-a.pem").read_text(), "in use at another address"),
                       ("nonsense", "cannot use the certificate")):
        fleet.b.machine.write("identity.pem", text)
        assert said in fleet.b.refusal()
    fleet.b.join().start()
    assert "another fleet" in fleet.init(directory=foreign.parent, check=False).stderr


def test_a_newer_schema_is_refused(make_fleet):
    fleet = make_fleet()
    fleet.database.sql("UPDATE bulkhead.fleet SET version = 2, oldest = 2;")
    assert "newer schema version 2" in fleet.a.join().refusal()
    assert "newer schema version 2" in fleet.init(check=False).stderr
    # A migration that keeps to what the last release calls lets hosts follow one at a time.
    fleet.database.sql("UPDATE bulkhead.fleet SET oldest = 1;")
    fleet.a.start().hold("c1")
    echo(fleet.a.create().mcp)


def test_init_can_be_run_again_and_says_what_is_wrong(make_fleet):
    fleet = make_fleet()
    before = {path: path.read_bytes() for path in fleet.keys.iterdir()}
    assert fleet.init("--host", "a", "--cell", "c1").stdout == ""
    assert "cell-big.nv.json" in fleet.init("--dedicated", "big").stdout
    assert before.items() < {path: path.read_bytes() for path in fleet.keys.iterdir()}.items()
    assert all(path.stat().st_mode & 0o077 == 0 for path in fleet.keys.iterdir())
    assert "lower-case" in fleet.init("--host", "Not A Name", check=False).stderr
    assert "has a fleet already" in fleet.init(directory=fleet.keys / "new", check=False).stderr

    assert "shared cell" in fleet.init("--dedicated", "c1", check=False).stderr
    (fleet.keys / "cell-c3.nv.json").unlink()
    assert "nomad var get" in fleet.init("--cell", "c3", check=False).stderr
    assert "twice" in fleet.a.cli("fleet", "job", "c1", "c1", check=False).stderr

    assert "in no fleet" in fleet.a.start().cli("fleet", "ls", check=False).stderr
    fleet.a.stop()
    fleet.a.join().start().hold("big")
    assert "no host holds a cell" in fleet.a.post_instance(expect=503).text
    fleet.a.hold("c1")
    fleet.a.create(workspace="acme")
    assert "no cell nope" in fleet.a.cli("fleet", "move", "acme", "nope", check=False).stderr
    assert "no host holds" in fleet.a.cli("fleet", "move", "acme", "c2", check=False).stderr
    fleet.a.cli("fleet", "move", "acme", "big")
    assert fleet.placement("acme")["cell"] == "big"


def test_a_cell_is_held_only_with_its_key_and_by_one_job(fleet):
    fleet.ignore_silence()
    fleet.a.create(id="server", workspace="acme")
    rival = fleet.b.hold("c1", job="rival", wait=False)
    assert rival.wait() == 1 and "two jobs claim cell c1" in rival.stderr()
    wrong = fleet.b.api.put("/fleet/cells/c1", {"key": "wrong", "job": "default/bulkhead"})
    assert wrong.status == 409 and "not the key of cell c1" in wrong.text
    assert fleet.owner("acme") is fleet.a

    first = fleet.tasks[0][1]
    fleet.b.hold("c1")
    assert first.wait() == 1 and "stale epoch" in first.stderr()
    wait_for(lambda: fleet.owner("acme") is fleet.b)


def test_a_host_that_has_lost_a_cell_can_change_nothing(fleet):
    fleet.a.create(with_volume(), "files", "acme")
    fleet.a.api.put("/workspaces/acme/secrets/EARLY", {"value": "in time"}, expect=200)
    # Behind its back, as if it had not yet heard.
    fleet.database.sql("UPDATE bulkhead.placements SET epoch = epoch + 100;")
    refused = fleet.a.api.put("/workspaces/acme/secrets/LATE", {"value": "too late"}, expect=503)
    assert "stale epoch" in refused.text
    assert fleet.database.value("SELECT count(*) FROM bulkhead.rows WHERE kind = 'secret'") == "1"
    assert "LATE" not in fleet.a.cli("secret", "ls").stdout


def test_a_host_that_is_cut_off_keeps_its_volume_until_it_hears(fleet):
    fleet.a.create(with_volume(), "files", "acme")
    session = fleet.a.connect("files")
    fleet.a.machine.cut_off(fleet.database.machine, fleet.b.machine, fleet.c.machine)
    fleet.b.hold("c1")
    wait_for(lambda: fleet.owner("acme", fleet.b) is fleet.b)
    assert "waits for host a" in str(refusal(fleet.b, "files"))
    sh(session, "echo written while cut off >/data/file")
    fleet.a.api.put("/workspaces/acme/secrets/KEY", {"value": "too late"}, expect=503)

    fleet.a.machine.cut_off()
    wait_for(lambda: refusal(fleet.b, "files") is None, "the volume")
    assert servers(fleet.a) == 0
    assert sh(fleet.a.connect("files"), "cat /data/file") == "written while cut off\n"


def test_a_target_with_too_little_disk_is_refused(make_fleet):
    fleet = make_fleet().ignore_silence()
    fleet.b.env["BULKHEAD_DISK_FLOOR"] = "1000t"
    fleet.start().hold_by_hand()
    fleet.a.create(with_volume(), "files", "acme")
    session = fleet.c.connect("files")
    sh(session, "head -c 20000000 /dev/urandom >/data/noise")

    said = fleet.c.cli("fleet", "move", "acme", "c2", check=False).stderr
    assert "stays in cell c1" in said and "host b" in said and "disk is nearly full" in said
    assert sh(session, "stat -c %s /data/noise") == "20000000\n"

    task = fleet.b.hold("c1", wait=False)
    assert task.wait() == 1 and "disk is nearly full" in task.stderr()
    assert sh(session, "stat -c %s /data/noise") == "20000000\n"
    assert fleet.owner("acme") is fleet.a
    fleet.c.hold("c1")
    wait_for(lambda: fleet.owner("acme") is fleet.c)
    wait_for(lambda: not list(fleet.b.state.glob("volumes/*/*")), "b to clear up")


def test_a_host_mount_keeps_its_workspace_where_it_is(make_fleet, scratch):
    fleet = make_fleet(BULKHEAD_HOST_MOUNTS=scratch).ignore_silence().start().hold_by_hand()
    mounted = example_spec(mounts=[{"source": str(scratch), "target": "/mnt"}])
    session = fleet.a.create(mounted, "mounted", "acme").mcp
    assert str(scratch) in fleet.a.cli("fleet", "move", "acme", "c2", check=False).stderr

    leaving = fleet.tasks[0][1]
    leaving.send_signal(signal.SIGTERM)
    leaving.wait_output(f"instance mounted has the host mount {scratch}")
    assert leaving.running()
    fleet.b.hold("c1").wait_output("waits: .*host mount")
    assert "host mount" in fleet.c.cli("fleet", "ls").stdout
    echo(session)

    fleet.c.api.put("/instances/mounted", {"name": "mounted", "json_spec": example_spec()},
                    expect=200)
    wait_for(lambda: fleet.owner("acme") is fleet.b)
    echo(session)


@pytest.mark.parametrize("outage", ["stopped", "frozen"])
def test_without_postgres_calls_and_wakes_go_on(fleet, outage):
    sleeper = fleet.a.create(example_spec(idle_timeout="1s"), "sleeper", "acme")
    token = make_token(fleet.a, "acme")["token"]
    with fleet.database.frozen() if outage == "frozen" else fleet.database.stopped():
        for member in fleet.hosts:
            wait_for(lambda: sleeper.get()["state"] == "sleeping", "its sleep")
            echo(member.connect("sleeper", token))
        for workspace in ("acme", "new"):
            refused = fleet.b.post_instance(id="new", workspace=workspace, expect=503)
            assert "database cannot be reached" in refused.text
        wait_for(lambda: "\nbulkhead_fleet_database_up 0" in fleet.c.api.get("/metrics").text)
        for member in (fleet.a, fleet.b):
            member.restart()
        echo(fleet.b.connect("sleeper", token))
    wait_for(lambda: fleet.b.post_instance(id="new", workspace="acme").status == 201)
    wait_for(lambda: "\nbulkhead_fleet_database_up 1" in fleet.c.api.get("/metrics").text)


def test_a_host_without_postgres_lists_a_workspace_that_has_moved_meanwhile(fleet):
    fleet.ignore_silence()
    fleet.a.create(id="moved", workspace="acme")
    fleet.put("acme", fleet.b)
    fleet.a.machine.cut_off(fleet.database.machine)
    fleet.b.cli("fleet", "move", "acme", "c3")
    export = wait_for(lambda: (reply := fleet.a.api.get("/export/instances")).status == 200
                      and reply.text, "b and c to hear that the move is over")
    assert '"moved"' in export and '"moved"' in fleet.a.api.get("/instances", expect=200).text


def test_past_the_grace_a_host_stops_serving(make_fleet):
    fleet = make_fleet().ignore_silence()
    fleet.a.env["BULKHEAD_FLEET_GRACE"] = "5s"
    fleet.start().hold_by_hand()
    fleet.a.create(id="on-a", workspace="one")
    fleet.a.create(id="on-b", workspace="two")
    with fleet.database.stopped():
        # Not with calls, since one that is under way as the grace ends is broken off.
        wait_for(lambda: "host_cut_off" in fleet.a.api.get("/health").text, "the grace to end")
        said = refusal(fleet.a, "on-a")
        assert said.status == 503 and "BULKHEAD_FLEET_GRACE" in str(said)
        assert refusal(fleet.c, "on-a").status == 503
        assert refusal(fleet.c, "on-b") is None
        fleet.a.api.get("/health", expect=503)
        assert "on-b" in fleet.a.cli("ps").stdout
    wait_for(lambda: refusal(fleet.a, "on-a") is None, "a to serve again")
