"""`df`, `volume ls` and `rm`, `cp`, and a workspace's disk total."""

import contextlib
import json
import os
import subprocess

import pytest

from harness import McpError, bulkhead, give, images, oci, shell_spec, wait_for

MIB = 1 << 20


@pytest.fixture(scope="module")
def daemon(make_module_daemon):
    return make_module_daemon()


def with_volume(name):
    return shell_spec(volumes=[{"name": name, "target": "/data"}])


def fill(directory, mebibytes):
    return f"for i in $(seq {mebibytes}); do head -c 1M /dev/zero >{directory}/$i; done"


def listed(daemon, *args):
    return json.loads(daemon.cli(*args, "--json").stdout)


def refusal(daemon, *args):
    result = daemon.cli(*args, check=False)
    assert result.returncode == 1, result
    return result.stderr


def test_df_agrees_with_du_and_says_whose_each_part_is(make_daemon, scratch):
    daemon = make_daemon(BULKHEAD_DATA_DIR=scratch / "data")
    image = oci.runnable(oci.Layer(oci.file("large", os.urandom(6 * MIB))))
    images.start(daemon, image, workspace="globex", own_files=True)
    used = daemon.create(with_volume("used"), workspace="acme")
    used.sh(f"""{fill('~', 3)}; {fill('/data', 4)}; cd /data; truncate -s 1G sparse
                for i in $(seq 1000); do ln 1 hard$i; ln -s /usr soft$i; : >empty$i; done""")
    gone = daemon.create(with_volume("left"), workspace="acme")
    gone.sh(fill("/data", 5))
    gone.delete()
    used.sh("echo for the log >/proc/$PPID/fd/2")
    wait_for(lambda: "for the log" in daemon.cli("logs", used.id).stdout, "the log's line")
    (daemon.state / "logs" / "stray").write_bytes(os.urandom(MIB))

    usage = listed(daemon, "df")
    du = subprocess.check_output(["du", "-scB1", daemon.state, scratch / "data"]).split()[-2]
    print(f"df {usage['host']['total_bytes']}, du {int(du)}")
    assert usage["host"]["total_bytes"] == pytest.approx(int(du), rel=0.05)

    rows = {row["workspace_id"]: row for row in usage["workspaces"]}
    mebibytes = {name: rows["acme"][f"{name}_bytes"] // MIB
                 for name in ("files", "volumes", "unused_volumes", "copies")}
    assert mebibytes == {"files": 3, "volumes": 4, "unused_volumes": 5, "copies": 0}
    assert rows["globex"]["copies_bytes"] > 6 * MIB and usage["host"]["images_bytes"] > 6 * MIB
    assert 2 * usage["host"]["total_bytes"] == sum(usage["host"].values()) + sum(
        row["total_bytes"] for row in rows.values())
    [own] = listed(daemon, "df", "-w", "acme", "--instances")
    assert (own["instance_id"], own["files_bytes"] // MIB) == (used.id, 3)
    assert own["logs_bytes"] == rows["acme"]["logs_bytes"] > 0
    assert "Images" in daemon.cli("df").stdout

    token = daemon.cli("token", "create", "-w", "acme", "--role", "manage").stdout.strip()
    seen = daemon.api.with_token(token).get("/storage", expect=200).json
    assert seen["workspaces"] == [rows["acme"]] and "host" not in seen


def test_a_volume_goes_only_once_no_instance_names_it(daemon):
    user, namesake = (daemon.create(with_volume("notes"), workspace=w) for w in ("one", "two"))
    user.sh(fill("/data", 2))
    namesake.sh("echo kept >/data/file")
    [row] = listed(daemon, "volume", "ls", "-w", "one")
    assert (row["name"], row["size_bytes"] // MIB, row["instances"]) == ("notes", 2, [user.id])

    remove = ("volume", "rm", "-w", "one", "notes")
    for _ in ("running", "stopped"):
        assert f"in use by instance {user.id}" in refusal(daemon, *remove)
        daemon.api.delete("/workspaces/one/volumes/notes", expect=409)
        daemon.cli("stop", user.id)
    user.delete()
    daemon.api.delete("/workspaces/one/volumes/pkg.1", expect=400)
    daemon.api.delete("/workspaces/one/volumes/other", expect=404)

    assert "name it with --workspace" in refusal(daemon, "volume", "rm", "notes")
    assert "Would delete volume notes" in daemon.cli(*remove, "--dry-run").stderr
    assert listed(daemon, "volume", "ls", "-w", "one")[0]["instances"] == []
    assert "Deleted volume notes of workspace one, with 2.0 MiB" in daemon.cli(*remove).stderr
    assert "has no volume notes" in refusal(daemon, *remove)
    assert daemon.create(with_volume("notes"), workspace="one").sh("ls /data").stdout == ""
    assert namesake.sh("cat /data/file").stdout == "kept\n"


def stopped_by(instance, script):
    with contextlib.suppress(McpError):
        instance.sh(f"{script}; sleep 50", check=False)
    return instance.wait_status("error")["error"]


def test_a_total_covers_every_instance_and_volumes_that_none_uses(daemon):
    daemon.cli("workspace", "set", "tight", "--disk", "24m")
    neighbour = daemon.create(shell_spec(), workspace="roomy")
    neighbour.sh(fill("~", 30))
    for name, mebibytes in (("left", 10), ("kept", 8)):
        daemon.create(with_volume(name), id=name, workspace="tight").sh(fill("/data", mebibytes))
    daemon.cli("rm", "left")
    daemon.cli("stop", "kept")

    writer = daemon.create(shell_spec(), workspace="tight")
    assert "disk total of 24m" in stopped_by(writer, fill("~", 8))
    daemon.cli("restart", writer.id, check=False)
    assert "disk total of 24m" in writer.wait_status("error")["error"]
    assert neighbour.sh("ls ~ | wc -l").stdout == "30\n" and neighbour.get()["restarts"] == 0

    daemon.cli("volume", "rm", "-w", "tight", "left")
    daemon.cli("restart", writer.id)
    writer.sh(fill("~", 8))
    daemon.cli("workspace", "set", "tight", "--disk", "12m")
    assert "disk total of 12m" in writer.wait_status("error")["error"]
    assert "give a unit" in refusal(daemon, "workspace", "set", "tight", "--disk", "20")


def test_a_total_covers_deleted_files_that_are_held_open(daemon):
    daemon.cli("workspace", "set", "hider", "--disk", "8m")
    hider = daemon.create(shell_spec(), workspace="hider")
    assert "disk total" in stopped_by(hider, "exec 3>~/f; rm ~/f; head -c 12M /dev/zero >&3")


def describe(top):
    return {str(path.relative_to(top)): os.readlink(path) if path.is_symlink() else
            (path.stat().st_mode & 0o700, path.is_dir() or path.read_bytes())
            for path in top.rglob("*")}


def test_cp_takes_a_tree_in_and_out_of_an_image_with_no_tools(daemon, scratch):
    boxed = images.start(daemon, oci.runnable(), volumes=[{"name": "cp", "target": "/data"}])
    tree = scratch / "tree"
    (tree / "sub" / "empty").mkdir(parents=True)
    (tree / "sub" / "caf\udce9\n.bin").write_bytes(os.urandom(3 * MIB))
    (tree / "run").write_text("#!/bin/sh\n")
    (tree / "run").chmod(0o755)
    (tree / "sub" / "link").symlink_to("../run")

    daemon.cli("cp", tree, f"{boxed.id}:/data")
    assert "Files: 3" in daemon.cli("cp", f"{boxed.id}:/data/tree", scratch / "back").stderr
    assert describe(scratch / "back") == describe(tree)

    (tree / "run").write_text("new")
    daemon.cli("cp", f"{tree}/.", f"{boxed.id}:/data/tree")
    daemon.cli("cp", f"{boxed.id}:/data/tree/sub/link", scratch / "back" / "run")
    assert (scratch / "back" / "run").read_text() == "new"

    assert "No such file" in refusal(daemon, "cp", f"{boxed.id}:/absent", scratch / "none")
    assert "No such file" in refusal(daemon, "cp", tree, f"{boxed.id}:/absent/below")
    assert "--max-size" in refusal(daemon, "cp", "--max-size", "1m", f"{boxed.id}:/data", scratch)
    assert bulkhead("cp", tree, scratch, check=False).returncode == 2
    assert "bulkhead exec" in daemon.cli("cp", f"{boxed.id}:/data", "-", check=False).stderr
    assert not (scratch / "none").exists()


def test_cp_follows_no_tenants_link_to_the_host(daemon, scratch):
    canary = scratch / "canary"
    canary.write_text("host")
    give(canary)
    tenant = daemon.create(shell_spec())
    tenant.sh(f"""mkdir -p ~/out/d; cd ~/out; echo tenant >file; chmod 6755 file; mkfifo pipe
                  ln -s {canary} absolute; ln -s ../canary climbs; ln -s .. d/up
                  ln -s d/up/../canary chained; ln -s {scratch} ~/door""")

    assert "No such file" in refusal(daemon, "cp", f"{tenant.id}:out/absolute", scratch / "read")
    refusal(daemon, "cp", canary, f"{tenant.id}:door/written")

    # A link of the operator's own, where the tenant has a file.
    (scratch / "out").mkdir()
    give(scratch / "out")
    (scratch / "out" / "file").symlink_to(canary)
    warnings = daemon.cli("cp", f"{tenant.id}:out", scratch).stderr
    assert all(f"{name} is left out" in warnings
               for name in ("absolute", "climbs", "chained", "pipe"))
    assert describe(scratch / "out") == {"file": (0o700, b"tenant\n"), "d": (0o700, True),
                                         "d/up": ".."}
    assert (scratch / "out" / "file").stat().st_mode & 0o6000 == 0
    assert canary.read_text() == "host" and sorted(os.listdir(scratch)) == ["canary", "out"]
