"""`fleet recover`, and what may cross it: the lost host's return, a move, or a second recovery."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

from harness import shell_spec, wait_for
from harness.fleet import FLEET_PORT
from helpers import host_of, refusal, sh, with_volume
from meddling import REFUSE, STALL, meddling, stalled


def lose_what_a_backup_lacks(fleet):
    """Leaves acme with b, and its volume on a, which is off. Returns the backup's path."""
    backup = fleet.directory / "backup"
    session = fleet.a.create(with_volume(), "files", "acme").mcp
    sh(session, "echo old >/data/file; head -c 3000000 /dev/urandom >/data/noise")
    fleet.a.create(shell_spec(volumes=[{"name": "deleted", "target": "/data"}]), "brief", "acme")
    fleet.a.api.delete("/instances/brief", expect=200)
    fleet.b.cli("backup", "-w", "acme", backup)
    fleet.a.api.delete("/workspaces/acme/volumes/deleted", expect=200)
    sh(session, "echo new >/data/file")
    fleet.a.power_off()
    fleet.b.hold("c1")
    wait_for(lambda: host_of(fleet, "acme") == "b")
    return backup


def cut_a_recovery_short(fleet):
    backup = lose_what_a_backup_lacks(fleet)
    with meddling(fleet, "new.volumes <> old.volumes", REFUSE):
        said = fleet.c.cli("fleet", "recover", "acme", "--from", backup, check=False).stderr
    assert "not today" in said


def test_a_recovery_that_was_cut_short_brings_no_deleted_volume_back(fleet):
    cut_a_recovery_short(fleet)
    fleet.a.power_on()
    wait_for(lambda: refusal(fleet.c, "files") is None, "the volume")
    assert sh(fleet.c.connect("files"), "cat /data/file") == "new\n"
    assert [row["name"] for row in fleet.c.api.get("/volumes").json["volumes"]] == ["data"]


def test_a_volume_is_not_deleted_while_another_host_has_it(fleet):
    cut_a_recovery_short(fleet)
    fleet.c.api.delete("/instances/files", expect=200)
    path = "/workspaces/acme/volumes/data"
    assert "host a still has" in fleet.c.api.delete(path, expect=409).text
    fleet.a.power_on()
    wait_for(lambda: fleet.c.api.delete(path).status == 200, "the volume")


def test_a_recovery_that_was_cut_short_does_not_replace_the_real_volumes(fleet):
    cut_a_recovery_short(fleet)

    # The workspace must reach a before its volumes reach b.
    fleet.a.machine.as_root("nft", "-f", "-", input=f"""table ip deaf {{ chain in {{
        type filter hook input priority 0; tcp dport {FLEET_PORT} drop; }}; }}""")
    fleet.a.power_on()
    fleet.a.hold("c1")
    wait_for(lambda: host_of(fleet, "acme") == "a")
    fleet.a.machine.as_root("nft", "delete table ip deaf")
    assert sh(fleet.a.connect("files"), "cat /data/file") == "new\n"


def test_a_recovery_under_way_has_the_volumes_to_itself(fleet):
    backup, pipe = lose_what_a_backup_lacks(fleet).read_bytes(), fleet.directory / "pipe"
    os.mkfifo(pipe)
    with ThreadPoolExecutor() as pool:
        recovery = pool.submit(fleet.c.cli, "fleet", "recover", "acme", "--from", pipe)
        with open(pipe, "wb", buffering=0) as feed:
            feed.write(backup[:10])
            fleet.b.process.wait_output("restore begun")
            for rival in (["--give-up"], ["--from", fleet.directory / "backup"]):
                refused = fleet.c.cli("fleet", "recover", "acme", *rival, check=False)
                assert "are being restored" in refused.stderr
            fleet.a.power_on()
            wait_for(lambda: "are being restored" in fleet.placement("acme").get("trouble", ""),
                     "b to turn a's volumes down")
            moved = fleet.c.cli("fleet", "move", "acme", "c3", check=False)
            assert "are being restored" in moved.stderr
            feed.write(backup[10:])
        recovery.result()
    assert sh(fleet.c.connect("files"), "cat /data/file") == "old\n"
    [file] = wait_for(lambda: list(fleet.a.state.glob("aside/*/volumes/data/file")))
    assert file.read_text() == "new\n"


def test_no_server_starts_on_volumes_that_are_being_restored(fleet):
    backup, pipe = lose_what_a_backup_lacks(fleet).read_bytes(), fleet.directory / "pipe"
    os.mkfifo(pipe)
    with ThreadPoolExecutor() as pool, meddling(fleet, "new.volumes <> old.volumes", STALL):
        pool.submit(fleet.c.cli, "fleet", "recover", "acme", "--from", pipe, check=False)
        pool.submit(fleet.b.cli, "fleet", "recover", "acme", "--give-up", check=False)
        with contextlib.ExitStack() as stack:
            with stalled(fleet):
                feed = stack.enter_context(open(pipe, "wb", buffering=0))
                fleet.b.process.wait_output("restore begun")
            wait_for(lambda: (reply := fleet.b.api.get("/fleet")).status == 200
                     and '"waits"' not in reply.text, "b to hear of the rival's end")
            assert refusal(fleet.b, "files")
            feed.write(backup)
    wait_for(lambda: refusal(fleet.c, "files") is None, "its start")
    assert sh(fleet.c.connect("files"), "cat /data/file") == "old\n"


def test_volumes_that_are_given_up_while_their_host_asks_for_the_workspace_are_set_aside(fleet):
    backup = lose_what_a_backup_lacks(fleet)
    fleet.a.machine.cut_off(fleet.b.machine)
    fleet.a.power_on()
    fleet.a.hold("c1")
    fleet.b.cli("fleet", "recover", "acme", "--from", backup)
    fleet.a.machine.cut_off()
    wait_for(lambda: host_of(fleet, "acme") == "a")
    assert sh(fleet.a.connect("files"), "cat /data/file") == "old\n"
    assert [path.read_text() for path in fleet.a.state.glob("aside/*/volumes/*/file")] == ["new\n"]
