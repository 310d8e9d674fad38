"""Workspaces that change hosts: by a move, by a loss, and by joining."""

import sqlite3

from harness import example_spec, images, oci, shell_spec, wait_for
from harness.apis import set_secret
from helpers import echo, make_token, refusal, servers, sh, steady, with_volume

FILL = "head -c 3000000 /dev/urandom >/data/noise; echo home >~/file; md5sum /data/noise ~/file"
CHECK = "md5sum /data/noise ~/file"
PERSONAL = {"per_user": True, "environment": {"KEY": "${user_secret:KEY}"},
            "user_secrets": {"KEY": {"description": "A key"}}}


def slots(member):
    return [path for kind in ("sandboxes", "volumes") for path in member.state.glob(f"{kind}/*/*")]


def wait_owner(fleet, workspace, member):
    wait_for(lambda: fleet.owner(workspace, member) is member, f"{workspace} to be on {member}")


def furnish(member):
    """Gives the workspace acme some of everything. Returns a check of it through any host."""
    set_secret(member, "acme", "KEY", "sesame-1234")
    member.api.put("/workspaces/acme", {"members": ["user:dev"], "instances": 9}, expect=200)
    token = make_token(member, "acme")["token"]
    own = member.api.post("/tokens", {"user": "dev"}, expect=201).json["token"]
    member.create(with_volume(environment={"KEY": "${secret:KEY}"}), "files", "acme")
    member.create(example_spec(tools={"pin": True}), "pinned", "acme")
    member.create(id="stopped", workspace="acme")
    member.cli("stop", "stopped")
    member.create(shell_spec(**PERSONAL), "personal", "acme")
    member.api.with_token(own).put("/me/secrets/personal/KEY", {"value": "my-own-key"}, expect=200)

    session, personal = member.connect("files", token), member.connect("personal", own)
    sums = sh(session, FILL + "; echo a line for the log >/proc/$PPID/fd/2")
    sh(personal, "echo mine >~/file")
    member.connect("pinned").tools()
    pins = wait_for(lambda: member.api.get("/instances/pinned/pins", expect=200).json["total"])
    wait_for(lambda: "a line for the log" in member.cli("logs", "files").stdout)

    def check(through):
        session.api, personal.api = through.api.with_token(token), through.api.with_token(own)
        assert sh(session, CHECK) == sums
        assert sh(session, "echo $KEY; touch /data/noise ~/file") == "sesame-1234\n"
        assert sh(personal, "echo $KEY; cat ~/file") == "my-own-key\nmine\n"
        assert through.api.get("/instances/pinned/pins", expect=200).json["total"] == pins
        assert through.api.get("/instances/stopped", expect=200).json["state"] == "stopped"
        assert through.api.get("/workspaces/acme", expect=200).json["members"] == ["user:dev"]
        assert "a line for the log" in through.cli("logs", "files").stdout

    return check


def test_a_workspace_moves_with_all_that_it_has(fleet):
    fleet.ignore_silence()
    check = furnish(fleet.b)
    assert fleet.owner("acme") is fleet.a
    sessions = [member.connect("pinned") for member in fleet.hosts]
    for old, new in ((fleet.a, fleet.b), (fleet.b, fleet.c), (fleet.c, fleet.a)):
        with steady(*(lambda session=session: echo(session) for session in sessions)):
            fleet.put("acme", new)
        assert fleet.owner("acme") is new
        check(old)
        wait_for(lambda: not slots(old) and not servers(old), f"{old} to let go")
        assert not (old.state / "aside").exists()
    fleet.a.restart()
    check(fleet.c)
    assert not any(secret in fleet.database.dump() for secret in ("sesame", "my-own-key"))

    fleet.b.cli("workspace", "rm", "acme")
    assert fleet.database.value("SELECT count(*) FROM bulkhead.rows") == "0"


ODD_FILES = """
import os
open("file", "w").write("x")
os.setxattr("file", "user.a", b"x" * 2000)
os.link("file", b"\\xff\\n")
os.chmod("file", 0o400)
os.mkfifo("pipe")
os.symlink("/etc", "link")
for _ in range(300):
    os.mkdir("d" * 200)
    os.chdir("d" * 200)
open("deep", "w").write("deep")
"""


def test_a_tenants_odd_files_do_not_hold_up_its_move(fleet):
    fleet.ignore_silence()
    session = fleet.a.create(with_volume(), "odd", "acme").mcp
    sh(session, f"cd /data; python3 -c '{ODD_FILES}'")
    survey = "find /data -mindepth 1 ! -type d -printf '%d %y %m %n %s %l\\n' | sort"
    before = sh(session, survey.replace("-mindepth 1", "-maxdepth 1"))
    fleet.put("acme", fleet.b)
    assert sh(session, survey) == before and before.count("\n") == 4
    assert "sending its files: warning" in fleet.a.log()


def test_an_imported_image_moves_with_its_workspace(fleet):
    fleet.ignore_silence()
    layers = oci.Layer(oci.file("old", "o")), oci.Layer(oci.whiteout("old"), oci.file("new", "x"))
    boxed = images.start(fleet.a, oci.runnable(*layers), "acme")
    fleet.put("acme", fleet.b)
    echo(fleet.c.connect(boxed.id))
    assert images.shell(boxed, "cat /new; ls /old 2>&1 || true").startswith("xls: /old: No such")
    assert [row["reference"] for row in images.listing(fleet.b)] == [
        row["reference"] for row in images.listing(fleet.a)]
    assert not list(fleet.b.state.glob("images/tmp/*"))


def test_a_call_under_way_is_finished_first(fleet):
    fleet.ignore_silence()
    fleet.a.create(with_volume(), "slow", "acme")
    session = fleet.c.connect("slow")
    with steady(lambda: sh(session, "touch /data/began; sleep 1; echo done >>/data/calls")) as made:
        wait_for(lambda: list(fleet.a.state.glob("volumes/*/data/began")))
        fleet.put("acme", fleet.b)
    assert sh(session, "cat /data/calls") == "done\n" * made[0]


def test_a_single_host_joins_with_all_that_it_has(make_fleet):
    fleet = make_fleet()
    check = furnish(fleet.a.start())
    fleet.a.stop()
    fleet.start()
    check(fleet.a)
    fleet.hold_by_hand()
    wait_for(lambda: refusal(fleet.b, "pinned") is None, "the workspace to be known")
    check(fleet.b)
    fleet.put("acme", fleet.c)
    check(fleet.b)

    fleet.c.stop()
    for name in ("DATABASE_URL", "ADDRESS", "IDENTITY"):
        del fleet.c.env[f"BULKHEAD_FLEET_{name}"]
    assert "state directory is a fleet's" in fleet.c.refusal()


def test_a_host_cannot_join_with_a_workspace_that_the_fleet_has(make_fleet):
    fleet = make_fleet()
    fleet.b.start().create(id="own", workspace="acme")
    fleet.b.stop()
    fleet.a.join().start().hold("c1")
    fleet.a.create(workspace="acme")
    assert "each have a workspace acme" in fleet.b.join().refusal()


def test_a_host_cannot_join_with_an_instance_id_that_the_fleet_has(make_fleet):
    fleet = make_fleet()
    fleet.b.start().create(id="server", workspace="own")
    fleet.b.stop()
    fleet.a.join().start().hold("c1")
    fleet.a.create(id="server", workspace="acme")
    assert "each have an instance server" in fleet.b.join().refusal()
    fleet.a.api.delete("/instances/server", expect=200)
    fleet.b.start().hold("c2")
    wait_for(lambda: refusal(fleet.a, "server") is None, "the instance to be known")


def test_a_workspace_can_move_while_it_asks_for_its_volumes(fleet):
    fleet.a.create(with_volume(), "files", "acme")
    fleet.a.machine.cut_off(fleet.database.machine, fleet.b.machine, fleet.c.machine)
    fleet.b.hold("c1")
    wait_owner(fleet, "acme", fleet.b)
    fleet.c.cli("fleet", "move", "acme", "c3")
    assert "waits for host a" in str(refusal(fleet.c, "files"))


def test_a_lost_host_gives_its_volumes_back_and_sets_the_rest_aside(fleet):
    fleet.a.create(with_volume(), "files", "acme")
    fleet.a.create(shell_spec(), "plain", "acme")
    sums = sh(fleet.b.connect("files"), FILL).splitlines()
    sh(fleet.b.connect("plain"), "echo scratch >~/file")
    fleet.a.power_off()
    fleet.b.hold("c1")
    assert sh(fleet.c.connect("plain"), "ls ~") == ""
    assert "waits for host a" in str(refusal(fleet.c, "files"))
    assert "for its volumes on host a" in fleet.c.cli("fleet", "ls").stdout

    # Also after a second move, and a restart.
    fleet.c.hold("c1")
    wait_owner(fleet, "acme", fleet.c)
    fleet.c.restart()
    assert "waits for host a" in str(refusal(fleet.b, "files"))

    fleet.a.power_on()
    wait_for(lambda: refusal(fleet.a, "files") is None, "the volume")
    assert sh(fleet.a.connect("files"), "md5sum /data/noise").strip() == sums[0]
    wait_for(lambda: not slots(fleet.a), "a to let go")
    assert servers(fleet.a) == 0
    [aside] = (fleet.a.state / "aside").iterdir()
    assert " plain\n" in (aside / "contents").read_text()
    assert "scratch\n" in [path.read_text() for path in aside.glob("sandboxes/**/file")]


def test_a_cell_that_goes_back_to_its_lost_host_finds_its_volumes_there(fleet):
    fleet.a.create(with_volume(), "files", "acme")
    sums = sh(fleet.b.connect("files"), FILL).splitlines()
    fleet.a.power_off()
    fleet.b.hold("c1")
    wait_owner(fleet, "acme", fleet.b)
    set_secret(fleet.b, "acme", "LATER", "made meanwhile")
    fleet.b.power_off()
    fleet.a.power_on()
    fleet.a.hold("c1")
    wait_owner(fleet, "acme", fleet.a)
    assert sh(fleet.c.connect("files"), "md5sum /data/noise").strip() == sums[0]
    assert "LATER" in fleet.c.cli("secret", "ls", "-w", "acme").stdout


def test_volumes_that_never_come_back_are_restored_or_given_up(fleet):
    for name in ("saved", "unsaved"):
        fleet.a.create(with_volume(), name, name)
        fleet.put(name, fleet.a)
        sh(fleet.a.connect(name), "echo kept >/data/file")
    backup = fleet.directory / "backup"
    fleet.b.cli("backup", "-w", "saved", backup)
    assert "waits for no host" in fleet.b.cli("fleet", "recover", "saved", "--give-up",
                                              check=False).stderr
    fleet.a.power_off()
    fleet.b.hold("c1")
    for name in ("saved", "unsaved"):
        wait_owner(fleet, name, fleet.b)

    wrong = fleet.c.cli("fleet", "recover", "unsaved", "--from", backup, check=False)
    assert "backup of workspace saved, not of unsaved" in wrong.stderr
    trial = "fleet", "recover", "saved", "--dry-run", "--from"
    assert "No such file" in fleet.c.cli(*trial, f"{backup}.typo", check=False).stderr
    assert "Would delete" in fleet.c.cli(*trial, backup).stderr
    assert "waits for host a" in str(refusal(fleet.c, "unsaved"))
    fleet.c.cli("fleet", "recover", "saved", "--from", backup)
    fleet.c.cli("fleet", "recover", "unsaved", "--give-up")
    assert sh(fleet.c.connect("saved"), "cat /data/file") == "kept\n"
    assert sh(fleet.c.connect("unsaved"), "ls /data") == ""

    fleet.a.power_on()
    wait_for(lambda: len(list(fleet.a.state.glob("aside/*/volumes/data/file"))) == 2)
    assert servers(fleet.a) == 0

    fleet.a.cli("workspace", "rm", "saved")
    fleet.a.cli("restore", "-w", "saved", backup)
    assert sh(fleet.a.connect("saved"), "cat /data/file") == "kept\n"


def test_a_host_with_a_new_disk_does_not_start_on_empty_volumes(fleet):
    fleet.a.create(with_volume(), "files", "acme")
    fleet.a.create(id="plain", workspace="acme")
    fleet.a.stop()
    fleet.a.state.rename(fleet.a.directory / "old")
    fleet.a.start().hold("c1")
    echo(fleet.b.connect("plain"))
    assert "on its earlier disk" in str(refusal(fleet.b, "files"))


def test_an_old_copy_of_the_database_is_only_a_cache(fleet):
    fleet.a.create(id="first", workspace="acme")
    with sqlite3.connect(fleet.a.state / "state.db") as live, sqlite3.connect(":memory:") as old:
        live.backup(old)
        fleet.a.create(id="second", workspace="acme")
        fleet.a.api.delete("/instances/first", expect=200)
        fleet.a.stop()
        old.backup(live)
    live.close()
    fleet.a.start()
    echo(fleet.b.connect("second"))
    assert refusal(fleet.a, "first").status == 404


def test_a_copy_from_before_the_host_joined_is_only_a_cache(make_fleet):
    fleet = make_fleet()
    fleet.a.start().create(id="first", workspace="acme")
    fleet.a.create(with_volume(), "kept", "acme")
    fleet.a.api.put("/workspaces/acme", {"members": ["user:dev"]}, expect=200)
    own = fleet.a.api.post("/tokens", {"user": "dev"}, expect=201).json
    valid, revoked = make_token(fleet.a, "acme"), make_token(fleet.a, "acme")
    sh(fleet.a.connect("kept"), "echo kept >/data/file")
    fleet.a.stop()
    with sqlite3.connect(fleet.a.state / "state.db") as live, sqlite3.connect(":memory:") as old:
        live.backup(old)
        fleet.start().hold_by_hand()
        wait_for(lambda: refusal(fleet.b, "kept", own["token"]) is None, "it to be known")
        fleet.a.api.delete("/instances/first", expect=200)
        for token in (own, revoked):
            fleet.a.api.delete(f"/tokens/{token['id']}", expect=200)
        fleet.a.stop()
        old.backup(live)
    live.close()
    fleet.a.start().hold("c1")
    wait_for(lambda: refusal(fleet.a, "first"), "the fleet's rows")
    assert sh(fleet.b.connect("kept"), "cat /data/file") == "kept\n"
    assert refusal(fleet.a, "kept", valid["token"]) is None
    assert [refusal(fleet.a, "kept", t["token"]).status for t in (own, revoked)] == [401, 401]


def test_hosts_restart_one_at_a_time_under_calls(fleet):
    for name in "abc":
        fleet.a.create(id=name, workspace=name)
    for member in fleet.hosts:
        through = fleet.others(member)[0]
        sessions = [through.connect(name) for name in "abc"]
        with steady(*(lambda session=session: echo(session) for session in sessions)):
            member.reload()
            member.restart()
            echo(member.connect(member.name))
    assert all(task.running() for _, task in fleet.tasks)
