"""`backup --workspace`, and `restore --workspace` into a host that is in use."""

import base64
import contextlib
import io
import json
import os
import sqlite3
import struct
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import FIXTURES, Instance, Process, give, host, images, oci, require_tool, shell_spec
from harness import wait_for
from harness.mirrors import PythonIndex
from harness.outside import PUBLIC

VOLUME = [{"name": "notes", "target": "/data"}]
LOOK = """ls / /replaced; cd /data; stat -c '%N %A %h %u %Y' * */*; cat one closed/file"""


@pytest.fixture(scope="module")
def source(make_module_daemon):
    """A host with one of everything in acme, and its backup."""
    daemon = make_module_daemon()
    daemon.cli("workspace", "set", "acme", "--memory", "1g", "--disk", "1g",
               "--members", "user:ann")
    daemon.cli("secret", "set", "-w", "acme", "KEY", input="marker-secret")
    daemon.cli("secret", "set", "-w", "acme", "BOUND", "--host", "api.test", input="marker-bound")
    daemon.cli("secret", "set", "-w", "globex", "OTHER", input="marker-other")
    daemon.create(shell_spec(), id="other", workspace="globex").sh("echo marker-other >~/file")
    spec = shell_spec(volumes=VOLUME, env_vars=["KEY", "BOUND"], environment={"V": "1"},
                      tools={"pin": True})
    notes = daemon.create(spec, id="notes", workspace="acme")
    daemon.api.put("/instances/notes", {"environment": {"V": "2"}}, expect=200)
    notes.mcp.tools()
    notes.sh("echo at home >~/file; head -c 3M /dev/urandom >~/large")

    daemon.image = oci.runnable(
        oci.Layer(oci.file("gone"), oci.directory("replaced"), oci.file("replaced/old")))
    images.load(daemon, daemon.image, "boxed:1")
    boxed = daemon.create(images.image_spec("boxed:1", volumes=VOLUME), "boxed", "acme")
    images.shell(boxed, """rm -r /gone /replaced; mkdir /replaced; chmod 500 /replaced; cd /data
        echo one >one; ln one two; ln -s /etc/passwd link; mkfifo pipe; truncate -s 100M hole
        mkdir closed; echo inside >closed/file; chmod 400 closed/file; chmod 500 closed""")
    daemon.looks = images.shell(boxed, LOOK)
    daemon.tokens = [
        daemon.api.post("/tokens", {"workspace_id": "acme", **more}, expect=201).json["token"]
        for more in ({}, {"user": "ann"})]
    daemon.backup = daemon.directory / "acme.tar.zst"
    daemon.cli("backup", "-w", "acme", daemon.backup)
    return daemon


@pytest.fixture(scope="module")
def target(make_module_daemon, source):
    """Another host, whose first tenant has the uid that acme had."""
    daemon = make_module_daemon()
    daemon.resident = daemon.create(shell_spec(volumes=VOLUME), id="resident", workspace="initech")
    daemon.resident.sh("echo mine >/data/one")
    images.load(daemon, source.image, "boxed:1")
    return daemon


@pytest.fixture
def undisturbed(target):
    """Leaves the target as it was, with the same process behind its resident's session."""
    def state():
        return (target.resident.sh("echo $PPID; cat /data/one").stdout,
                [w["id"] for w in target.api.get("/workspaces").json["workspaces"]],
                target.api.get("/tokens").json, target.api.get("/secrets").json,
                [sorted(target.state.glob(f"{top}/*/*")) for top in ("volumes", "sandboxes")])

    before = state()
    yield
    wait_for(lambda: state() == before, "the target to be as it was")
    assert target.resident.get()["restarts"] == 0


def split(backup):
    """The envelope of the rows, and the archive of the files."""
    data = backup.read_bytes()
    end = 8 + struct.unpack_from("<I", data, 4)[0]
    return json.loads(data[8:end]), data[end:]


def join(envelope, archive):
    text = json.dumps(envelope).encode()
    return struct.pack("<II", 0x184D2A5B, len(text)) + text + archive


def refusal(daemon, *args, **options):
    result = daemon.cli(*args, check=False, **options)
    assert result.returncode == 1, result
    return result.stderr


def row_counts(daemon):
    """Of every table that has a workspace's rows, so that a new one cannot be forgotten."""
    with contextlib.closing(sqlite3.connect(daemon.state / "state.db")) as db:
        tables = db.execute("""SELECT m.name, (SELECT count(*) FROM pragma_table_info(m.name))
                               FROM sqlite_master m, pragma_table_info(m.name) c
                               WHERE m.type = 'table' AND c.name = 'workspace'""").fetchall()
        count = "SELECT count(*) FROM {} WHERE workspace = 'acme'"
        return {name: (columns, db.execute(count.format(name)).fetchone()[0])
                for name, columns in tables}


def test_a_workspace_serves_on_another_live_host(source, target, undisturbed):
    assert "Restored workspace acme" in target.cli("restore", "-w", "acme", source.backup).stderr
    notes = Instance(target, "notes", "acme", None)
    assert row_counts(target) == {"instances": (4, 2), "secrets": (4, 2), "tokens": (12, 2),
                                  "tenures": (4, 0)}
    for token in source.tokens:
        assert notes.connect(token).tools() == ["sh"]
    assert notes.sh("cat ~/file; echo $V; test $KEY = marker-secret").stdout == "at home\n2\n"
    assert images.shell(Instance(target, "boxed", "acme", None), LOOK) == source.looks
    assert "gone" not in source.looks and "old" not in source.looks

    old, new = (d.api.get("/workspaces/acme", expect=200).json for d in (source, target))
    assert old.pop("uid") != (uid := new.pop("uid")) and old == new
    files = [*target.state.glob("volumes/1/notes/*"), *target.state.glob("sandboxes/1/*/upper")]
    assert {path.lstat().st_uid for path in files} == {uid}
    assert (target.state / "volumes/1/notes/hole").stat().st_blocks < 1000
    placeholders = {Instance(d, "notes", "acme", None).sh("echo $BOUND").stdout
                    for d in (source, target)}
    assert len(placeholders) == 1 and "marker" not in placeholders.pop()
    secrets = [d.api.get("/secrets?workspace_id=acme", expect=200).json for d in (source, target)]
    assert secrets[0] == secrets[1] and "api.test:443" in str(secrets[1])
    pins = [d.api.get("/instances/notes/pins", expect=200).json for d in (source, target)]
    assert pins[0] == pins[1] and pins[0]["total"] == 1

    assert "/restore" in target.cli("audit", "-w", "acme", "--type", "change", "--json").stdout

    target.reload()
    target.cli("rollback", "notes")
    assert notes.sh("echo $V; echo more >>/data/one").stdout == "1\n"
    target.cli("workspace", "rm", "acme")


def test_a_backup_has_its_own_key_and_nothing_of_others(source, target, undisturbed, scratch):
    envelope, archive = split(source.backup)
    host_key = (source.state / "secret.key").read_text().strip()
    everything = json.dumps(envelope).encode() + subprocess.check_output(["zstd", "-d"],
                                                                         input=archive)
    assert b"at home" in everything and source.backup.stat().st_mode & 0o777 == 0o600
    assert not any(text.encode() in everything for text in (host_key, "marker-", source.token))
    listing = ["tar", "--zstd", "--warning=none", "-tf", source.backup]
    assert b"data/notes/one" in subprocess.check_output(listing)

    keys = {"own": base64.b64encode(os.urandom(32)).decode(), "old": envelope["key"],
            "host": host_key, "short": "hunter2"}
    for name, key in keys.items():
        (scratch / name).write_text(key + "\r\n")
    save, restore = (("backup", "-w", "acme", scratch / "backup"),
                     ("restore", "-w", "acme", scratch / "backup"))
    assert "the host's key" in refusal(source, *save, "--key-file", scratch / "host")
    assert "32 bytes" in refusal(source, *save, "--key-file", scratch / "short")
    source.cli(*save, "--key-file", scratch / "own")
    assert "key" not in split(scratch / "backup")[0]

    assert "--key-file" in refusal(target, *restore)
    assert "another key" in refusal(target, *restore, "--key-file", scratch / "old")
    target.cli(*restore, "--key-file", scratch / "own")
    Instance(target, "notes", "acme", None).sh("test $KEY = marker-secret")
    target.cli("workspace", "rm", "acme")


def test_an_id_that_collides_is_refused_before_anything_changes(source, target, undisturbed):
    assert "workspace acme exists" in refusal(source, "restore", "-w", "acme", source.backup)
    assert "of workspace acme" in refusal(target, "restore", "-w", "acne", source.backup)

    squatter = target.create(id="boxed", workspace="initech")
    removed = target.log().count("workspace removed")
    message = refusal(target, "restore", "-w", "acme", source.backup)
    assert "initech has an instance with the id boxed" in message
    target.api.get("/workspaces/acme", expect=404)
    assert target.log().count("workspace removed") == removed
    squatter.delete()


def archive_of(*members):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as tar:
        manifest = tarfile.TarInfo("backup.json")
        manifest.size = len(text := b'{"version": 2}')
        tar.addfile(manifest, io.BytesIO(text))
        for name, kind, link in (*members, ("complete", tarfile.REGTYPE, "")):
            info = tarfile.TarInfo(name)
            info.type, info.linkname, info.mode = kind, link, 0o755
            tar.addfile(info)
    return out.getvalue()


def test_a_damaged_or_altered_backup_leaves_nothing(source, target, undisturbed, scratch):
    envelope, archive = split(source.backup)
    whole = source.backup.read_bytes()
    volume = ("data/notes", tarfile.DIRTYPE, "")
    cases = [
        (b"", "not a file that"),
        (whole[:100], "cut short"),
        (whole[:-(1 << 20)], "cut short"),
        (join({**envelope, "version": 3}, archive), "format version 3"),
        (join({**envelope, "sealed": envelope["sealed"][::-1]}, archive), "is damaged"),
        (join(envelope, archive_of(("data/notes", tarfile.SYMTYPE, "../0/notes"))), "altered"),
        (join(envelope, archive_of(("data/../../x", tarfile.REGTYPE, ""))), "altered"),
        (join(envelope, archive_of(("state/abc", tarfile.DIRTYPE, ""))), "altered"),
        (join(envelope, archive_of(volume, ("data/notes/k", tarfile.LNKTYPE, "state.db"))),
         "altered"),
        (join(envelope, archive_of(volume, ("data/notes/l", tarfile.SYMTYPE, str(scratch)),
                                   ("data/notes/l/x", tarfile.REGTYPE, ""))), "symlink"),
    ]
    for data, words in cases:
        (scratch / "backup").write_bytes(data)
        assert words in refusal(target, "restore", "-w", "acme", scratch / "backup")
        wait_for(lambda: target.api.get("/workspaces/acme").status == 404, "the removal")
    assert os.listdir(scratch) == ["backup"]

    (scratch / "backup").write_bytes(join(envelope, archive_of(volume)))
    target.cli("restore", "-w", "acme", scratch / "backup")
    target.cli("workspace", "rm", "acme")
    elsewhere = ("--state-dir", scratch / "state")
    assert "with --workspace" in refusal(source, "restore", *elsewhere, source.backup)


def test_a_restore_that_a_reload_cuts_off_is_cleared_away(source, target, undisturbed, scratch):
    os.mkfifo(scratch / "pipe")
    argv = [host.BULKHEAD, "restore", "-w", "acme", give(scratch / "pipe")]
    with Process(argv, {"BULKHEAD_SOCKET": target.socket}) as restore:
        with open(scratch / "pipe", "wb", buffering=0) as pipe:
            pipe.write(source.backup.read_bytes()[:-(1 << 20)])
            wait_for(lambda: list(target.state.glob("sandboxes/1/.inbox/*/*/*")), "some files")
            target.reload()
            assert restore.wait() == 1


def test_a_prepared_package_comes_along(make_daemon, outside, scratch):
    index = PythonIndex()
    url = f"http://pypi.test:{outside.serve(PUBLIC, index, name='pypi.test').port}/simple"
    files = {"shell.py": (FIXTURES / "shell_server.py").read_text(),
             "start.py": "import runpy\ndef main(): runpy.run_module('shell')"}
    index.publish("shell-mcp", "1.0.0", files, {"shell-mcp": "start:main"})
    require_tool("uvx")
    daemon = make_daemon(BULKHEAD_PYPI_INDEX=url)
    daemon.create({"type": "command", "command": "uvx", "args": ["shell-mcp"]}, "tool", "acme")
    daemon.cli("backup", "-w", "acme", scratch / "backup")
    daemon.cli("workspace", "rm", "acme")
    daemon.cli("workspace", "set", "successor")
    index.online = False

    daemon.cli("restore", "-w", "acme", scratch / "backup")
    assert Instance(daemon, "tool", "acme", None).sh("echo up").stdout == "up\n"
    assert daemon.api.get("/storage?workspace_id=acme").json["workspaces"][0]["packages_bytes"] > 0


def test_a_restore_stops_at_the_floor_of_free_space(source, make_daemon):
    full = make_daemon(BULKHEAD_DISK_FLOOR="1000t")
    assert "BULKHEAD_DISK_FLOOR" in refusal(full, "restore", "-w", "acme", source.backup)
    wait_for(lambda: full.api.get("/workspaces/acme").status == 404, "the removal")


def test_sleeping_and_stopped_instances_come_back_so_for_a_single_user(make_daemon):
    daemon = make_daemon(BULKHEAD_SINGLE_USER="true")
    sleeper = daemon.create(shell_spec(idle_timeout="1s"), "sleeper", "acme")
    sleeper.sh("echo kept >~/file")
    daemon.create(id="stopped", workspace="acme")
    daemon.cli("stop", "stopped")
    wait_for(lambda: sleeper.get()["state"] == "sleeping", "its sleep")
    backup = daemon.cli("backup", "-w", "acme", "-", text=False).stdout
    daemon.cli("workspace", "rm", "acme")

    daemon.cli("restore", "-w", "acme", "-", input=backup, text=False)
    listed = daemon.api.get("/instances", expect=200).json["instances"]
    assert [instance["state"] for instance in listed] == ["sleeping", "stopped"]
    assert Instance(daemon, "sleeper", "acme", None).sh("cat ~/file").stdout == "kept\n"


@pytest.mark.parametrize("deleted, status, said", [
    ("/instances/files", 0, "warning: an instance was deleted meanwhile"),
    ("/workspaces/acme", 1, "the workspace was removed meanwhile"),
], ids=["instance", "workspace"])
def test_a_backup_says_what_was_deleted_under_it(make_daemon, deleted, status, said):
    daemon = make_daemon()
    files = daemon.create(shell_spec(), "files", "acme")
    files.sh("for name in 1 2 3 4; do head -c 8000000 /dev/urandom >~/$name; done")
    assert "meanwhile" not in daemon.cli("backup", "-w", "acme", daemon.directory / "whole").stderr
    backup = Process([host.BULKHEAD, "backup", "-w", "acme", "-"],
                     {"BULKHEAD_SOCKET": daemon.socket}, stdout=subprocess.PIPE)
    with ThreadPoolExecutor() as pool, backup.popen.stdout as archive:
        archive.read(100000)
        deletion = pool.submit(daemon.api.delete, deleted, expect=200)
        wait_for(lambda: not list(daemon.state.glob("sandboxes/*/*/upper")), "its files to go")
        archive.read()
        deletion.result()
    assert backup.wait() == status and said in backup.stderr()
