"""Failures at the worst moment."""

import secrets

from harness import wait_for
from harness.apis import set_secret
from helpers import echo, host_of, refusal, sh, with_volume
from meddling import REFUSE, STALL, meddling, stalled


def on_take(fleet, member, statement):
    return meddling(fleet, f"new.host = '{member.name}' AND old.host <> new.host", statement)


def power_off_as_it_takes(fleet, member, cell):
    """Postgres goes on with the call, and the host never has the answer."""
    member.hold(cell, wait=False)
    with stalled(fleet):
        member.power_off()


def lose_the_only_copy(fleet):
    """Leaves acme with c, and its volume on b, which is off and has never served it."""
    fleet.a.create(with_volume(), "files", "acme")
    sh(fleet.a.connect("files"), "echo kept >/data/file; echo home >~/file")
    with on_take(fleet, fleet.b, STALL):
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
    with on_take(fleet, fleet.b, REFUSE):
        assert "not today" in fleet.c.cli("fleet", "move", "acme", "c2", check=False).stderr
    wait_for(lambda: not list(fleet.b.state.glob("volumes/*/data")), "b to clear up")
    assert not (fleet.b.state / "aside").exists()
    fleet.put("acme", fleet.b)
    assert sh(fleet.c.connect("files"), "cat /data/file") == "kept\n"


def test_a_host_that_is_lost_during_a_large_answer_holds_up_nobody(fleet):
    fleet.a.create(id="server", workspace="acme")
    for number in range(16):
        set_secret(fleet.a, "acme", f"KEY{number}", secrets.token_hex(30000))
    with on_take(fleet, fleet.b, STALL):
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
