"""Failures at the worst moment, which a trigger in Postgres draws out."""

import contextlib
import os
import secrets
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Process, host, shell_spec, wait_for
from harness.apis import set_secret
from harness.fleet import FLEET_PORT
from helpers import echo, refusal, sh, with_volume


@contextlib.contextmanager
def meddling(fleet, condition, statement):
    """Runs that statement as a part of each such change to a placement."""
    fleet.database.sql(f"""
        CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN PERFORM {statement}; RETURN new; END $$;
        CREATE TRIGGER meddle BEFORE UPDATE ON bulkhead.placements FOR EACH ROW
        WHEN ({condition}) EXECUTE FUNCTION meddle();""")
    yield
    fleet.database.sql("DROP FUNCTION meddle CASCADE;")


def on_take(fleet, member, statement):
    return meddling(fleet, f"new.host = '{member.name}' AND old.host <> new.host", statement)


def wait_for_pg_sleep(fleet):
    sleeping = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    wait_for(lambda: fleet.database.value(sleeping) == "1", "the call to Postgres")


def power_off_as_it_takes(fleet, member, cell):
    """Postgres goes on with the call, and the host never has the answer."""
    member.hold(cell, wait=False)
    wait_for_pg_sleep(fleet)
    member.power_off()


def host_of(fleet, workspace):
    return fleet.database.value(
        f"SELECT host FROM bulkhead.placements WHERE workspace = '{workspace}'")


def lose_the_only_copy(fleet):
    """Leaves acme with c, and its volume on b, which is off and has never served it."""
    fleet.a.create(with_volume(), "files", "acme")
    sh(fleet.a.connect("files"), "echo kept >/data/file; echo home >~/file")
    with on_take(fleet, fleet.b, "pg_sleep(1.5)"):
        power_off_as_it_takes(fleet, fleet.b, "c1")
    wait_for(lambda: not list(fleet.a.state.glob("volumes/*/data")), "a to let go")
    fleet.c.hold("c1")
    wait_for(lambda: host_of(fleet, "acme") == "c")
    assert "waits for host b" in str(refusal(fleet.c, "files"))


def test_a_host_that_was_lost_as_it_took_volumes_gives_them_back(fleet):
    lose_the_only_copy(fleet)
    fleet.b.power_on()
    wait_for(lambda: refusal(fleet.c, "files") is None, "the volume")
    assert sh(fleet.c.connect("files"), "cat /data/file") == "kept\n"
    wait_for(lambda: not list(fleet.b.state.glob("volumes/*/data")), "b to let go")
    assert [path.read_text() for path in fleet.b.state.glob("aside/**/file")] == ["home\n"]


def test_such_volumes_are_set_aside_if_they_were_given_up(fleet):
    lose_the_only_copy(fleet)
    fleet.c.cli("fleet", "recover", "acme", "--give-up")
    fleet.b.power_on()
    [file] = wait_for(lambda: list(fleet.b.state.glob("aside/*/volumes/data/file")))
    assert file.read_text() == "kept\n"


def test_a_move_that_keeps_failing_ends_and_leaves_nothing(fleet):
    fleet.a.create(with_volume(), "files", "acme")
    sh(fleet.a.connect("files"), "echo kept >/data/file")
    with on_take(fleet, fleet.b, "bulkhead.refuse('STA', 'not today')"):
        assert "not today" in fleet.c.cli("fleet", "move", "acme", "c2", check=False).stderr
    wait_for(lambda: not list(fleet.b.state.glob("volumes/*/data")), "b to clear up")
    assert not (fleet.b.state / "aside").exists()
    fleet.put("acme", fleet.b)
    assert sh(fleet.c.connect("files"), "cat /data/file") == "kept\n"


def test_a_host_that_is_lost_during_a_large_answer_holds_up_nobody(fleet):
    fleet.a.create(id="server", workspace="acme")
    for number in range(16):
        set_secret(fleet.a, "acme", f"KEY{number}", secrets.token_hex(30000))
    with on_take(fleet, fleet.b, "pg_sleep(1.5)"):
        power_off_as_it_takes(fleet, fleet.b, "c1")
        wait_for(lambda: fleet.a.api.put("/workspaces/acme/secrets/LATER",
                                         {"value": "goes on"}).status == 200, "a change")
    echo(fleet.c.connect("server"))


def test_a_change_outlasts_a_database_that_commits_lazily(fleet):
    fleet.a.create(id="server", workspace="acme")
    fleet.database.sql("""ALTER SYSTEM SET synchronous_commit = off;
                          ALTER SYSTEM SET wal_writer_delay = '10s'; SELECT pg_reload_conf();""")
    for number in range(3):
        set_secret(fleet.a, "acme", f"KEY{number}", "acknowledged")
    fleet.database.kill()
    fleet.database.start()
    assert fleet.database.value("SELECT count(*) FROM bulkhead.rows WHERE kind = 'secret'") == "3"


def test_volumes_that_wait_keep_no_workspace_from_coming(make_fleet):
    fleet = make_fleet().start()
    fleet.a.hold("c1")
    for number in range(40):
        fleet.a.create(with_volume(), f"files{number}", f"team{number}")
        fleet.a.api.post(f"/instances/files{number}/stop", expect=200)
    fleet.a.power_off()
    fleet.b.hold("c1")
    left = "SELECT count(*) FROM bulkhead.placements WHERE host = 'a'"
    wait_for(lambda: fleet.database.value(left) == "0", "all to be taken")
    echo(fleet.b.create(workspace="new").mcp)


def replace_disk(member):
    member.stop()
    member.state.rename(member.directory / "old")


def test_a_workspace_that_is_handed_to_a_new_disk_still_waits_for_its_volumes(fleet):
    fleet.a.create(with_volume(), "files", "acme")
    fleet.a.create(id="plain", workspace="acme")
    replace_disk(fleet.a)
    fleet.b.hold("c1")
    wait_for(lambda: host_of(fleet, "acme") == "b")
    echo(fleet.b.connect("plain"))
    fleet.a.start().hold("c1")
    wait_for(lambda: host_of(fleet, "acme") == "a")
    assert "on its earlier disk" in str(refusal(fleet.b, "files"))


def test_a_host_with_a_new_disk_lets_go_of_a_cell_that_it_cannot_open(make_fleet):
    fleet = make_fleet().start()
    task = fleet.a.hold("c1")
    fleet.a.create(with_volume(), "files", "acme")
    fleet.a.create(id="plain", workspace="acme")
    replace_disk(fleet.a)
    fleet.a.start()
    assert task.wait() == 1
    fleet.b.hold("c1")
    wait_for(lambda: host_of(fleet, "acme") == "b")
    echo(fleet.c.connect("plain"))
    assert "waits for host a" in str(refusal(fleet.c, "files"))


def test_a_revocation_that_waits_is_not_undone_by_a_use_elsewhere(fleet):
    fleet.a.create(id="server", workspace="acme")
    fleet.a.api.put("/workspaces/acme", {"members": ["user:dev"]}, expect=200)
    token = fleet.a.api.post("/tokens", {"user": "dev"}, expect=201).json
    entry = f"FROM bulkhead.directory WHERE key = '{token['id']}'"

    fleet.c.machine.cut_off(fleet.database.machine)
    fleet.c.api.get("/fleet", expect=503)
    echo(fleet.b.connect("server", token["token"]))
    wait_for(lambda: fleet.database.value(f"SELECT entry->'used_at_ms' {entry}") != "0", "its use")
    assert "is retried" in fleet.c.api.delete(f"/tokens/{token['id']}", expect=503).text
    fleet.c.machine.cut_off()
    wait_for(lambda: fleet.database.value(f"SELECT entry IS NULL {entry}") == "t", "its end")
    fleet.b.restart()
    assert refusal(fleet.b, "server", token["token"]).status == 401


def test_a_removal_that_is_repeated_reaches_the_other_hosts(fleet):
    fleet.a.create(id="server", workspace="acme")
    fleet.a.api.put("/workspaces/acme", {"members": ["user:dev"]}, expect=200)
    token = fleet.a.api.post("/tokens", {"user": "dev"}, expect=201).json["token"]
    visits = "SELECT count(*) FROM bulkhead.directory WHERE kind = 'visit'"

    fleet.c.machine.cut_off(fleet.database.machine)
    fleet.c.api.delete("/users/dev", expect=503)
    echo(fleet.b.connect("server", token))
    wait_for(lambda: fleet.database.value(visits) == "1", "the visit")
    fleet.c.machine.cut_off()
    wait_for(lambda: fleet.c.api.get("/fleet").status == 200, "c to hear of it")
    fleet.c.api.delete("/users/dev", expect=200)
    assert fleet.b.api.get("/users", expect=200).json["users"][0]["status"] == "removed"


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
    with meddling(fleet, "new.volumes <> old.volumes", "bulkhead.refuse('STA', 'not today')"):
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
    with ThreadPoolExecutor() as pool, meddling(fleet, "new.volumes <> old.volumes", "pg_sleep(2)"):
        pool.submit(fleet.c.cli, "fleet", "recover", "acme", "--from", pipe, check=False)
        pool.submit(fleet.b.cli, "fleet", "recover", "acme", "--give-up", check=False)
        wait_for_pg_sleep(fleet)
        with open(pipe, "wb", buffering=0) as feed:
            fleet.b.process.wait_output("restore begun")
            wait_for(lambda: "waits" not in fleet.placement("acme", fleet.b), "the rival's end")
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


@pytest.mark.parametrize("deleted, status, said", [
    ("/instances/files", 0, "warning: an instance was deleted meanwhile"),
    ("/workspaces/acme", 1, "the workspace was removed meanwhile"),
], ids=["instance", "workspace"])
def test_a_backup_says_what_was_deleted_under_it(fleet, deleted, status, said):
    session = fleet.a.create(shell_spec(), "files", "acme").mcp
    sh(session, "for name in 1 2 3 4; do head -c 8000000 /dev/urandom >~/$name; done")
    assert "meanwhile" not in fleet.a.cli("backup", "-w", "acme", fleet.directory / "whole").stderr
    backup = Process([host.BULKHEAD, "backup", "-w", "acme", "-"],
                     {"BULKHEAD_SOCKET": fleet.a.socket}, root=True, stdout=subprocess.PIPE)
    with ThreadPoolExecutor() as pool, backup.popen.stdout as archive:
        archive.read(100000)
        deletion = pool.submit(fleet.a.api.delete, deleted, expect=200)
        wait_for(lambda: not list(fleet.a.state.glob("sandboxes/*/*/upper")), "its files to go")
        archive.read()
        deletion.result()
    assert backup.wait() == status and said in backup.stderr()
