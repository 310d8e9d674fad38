"""`bulkhead backup` and `restore`, and the state that earlier releases wrote."""

import contextlib
import io
import json
import os
import re
import subprocess
import tarfile
import threading

from harness import FIXTURES, Instance, bulkhead, give, host, images, oci
from harness import require_tool, shell_spec, user
from harness.mirrors import PythonIndex
from harness.outside import PUBLIC

RELEASES = FIXTURES / "releases"
VOLUME = [{"name": "notes", "target": "/data"}]


def fill(daemon):
    """One of each thing that state holds, using nothing that depends on this host."""
    daemon.cli("workspace", "set", "acme", "--memory", "1g")
    daemon.cli("secret", "set", "-w", "acme", "KEY", input="marker-secret")
    spec = shell_spec(volumes=VOLUME, env_vars=["KEY"])
    instance = daemon.create(spec, id="notes", workspace="acme")
    token = daemon.cli("token", "create", "-w", "acme").stdout.strip()
    instance.sh(f"echo at home >~/file; echo {token} >/data/token")


def check(daemon):
    instance = Instance(daemon, "notes", "acme", None)
    script = "cat ~/file; test $KEY = marker-secret && echo secret; echo more >>/data/token"
    assert instance.sh(script).stdout == "at home\nsecret\n"
    assert instance.connect(instance.sh("head -n1 /data/token").stdout.strip()).tools() == ["sh"]
    assert daemon.api.get("/workspaces/acme", expect=200).json["memory"] == "1g"


@contextlib.contextmanager
def other_subordinate_ids(scratch):
    (scratch / "subids").write_text(f"{user().pw_name}:7000000:65536\n")
    with contextlib.ExitStack() as undo:
        for path in ("/etc/subuid", "/etc/subgid"):
            host.bind(scratch / "subids", path)
            undo.callback(subprocess.run, ["umount", path], check=True)
        yield


def test_a_restored_backup_serves_the_same_under_other_ids(make_daemon, scratch):
    old = make_daemon()
    fill(old)
    layer = oci.Layer(oci.file("gone"), oci.directory("replaced"), oci.file("replaced/old"))
    boxed = images.start(old, oci.runnable(layer), volumes=VOLUME)
    images.shell(boxed, r"""
        rm -r /gone /replaced; mkdir /replaced; cd /data
        echo one >one; ln one two; ln -s /etc/passwd link; mkfifo pipe
        echo odd >"$(printf 'caf\351\n.txt')"; truncate -s 100M hole; echo end >>hole
        echo start >tail; truncate -s 9M tail; truncate -s 9M void
        mkdir closed; echo inside >closed/file; chmod 500 closed
    """)
    look = """ls / /replaced; cd /data; stat -c '%N %A %h %u %Y' * */*; md5sum tail void
              cat one caf*; tail -c4 hole"""
    before = images.shell(boxed, look, text=False)
    assert before.endswith(b"one\nodd\nend\n") and b"gone" not in before

    old.cli("backup", scratch / "backup")
    assert (scratch / "backup").stat().st_mode & 0o777 == 0o600
    old.stop()

    with other_subordinate_ids(scratch):
        new = make_daemon(start=False, BULKHEAD_DATA_DIR=scratch / "data")
        new.cli("restore", "--data-dir", scratch / "data", scratch / "backup")
        check(new.start())
        boxed.daemon = new
        assert images.shell(boxed, look, text=False) == before
        assert next(scratch.glob("data/volumes/*/notes/hole")).stat().st_blocks < 1000
        new.stop()


def test_a_prepared_package_is_restored_and_an_image_can_be_left_out(make_daemon, outside, scratch):
    index = PythonIndex()
    url = f"http://pypi.test:{outside.serve(PUBLIC, index, name='pypi.test').port}/simple"
    files = {"shell.py": (FIXTURES / "shell_server.py").read_text(),
             "start.py": "import runpy\ndef main(): runpy.run_module('shell')"}
    index.publish("shell-mcp", "1.0.0", files, {"shell-mcp": "start:main"})
    spec = {"type": "command", "command": "uvx", "args": ["shell-mcp"]}
    settings = {"BULKHEAD_PYPI_INDEX": url, "BULKHEAD_SINGLE_USER": "true"}
    require_tool("uvx")

    old = make_daemon(**settings)
    old.create(spec, id="tool")
    images.load(old, oci.runnable())
    old.cli("backup", "--no-images", scratch / "backup", env=settings)
    index.online, requests = False, len(index.requests)

    new = make_daemon(start=False, **settings)
    assert "BULKHEAD_SINGLE_USER=true" in new.cli("restore", scratch / "backup", check=False).stderr
    new.cli("restore", scratch / "backup", env=settings)
    assert Instance(new.start(), "tool", "default", None).sh("echo up").stdout == "up\n"
    assert new.create(spec).get()["package"] == "shell-mcp==1.0.0"
    assert len(index.requests) == requests
    assert new.cli("image", "ls", "--json").stdout == "[]\n"


def test_a_backup_under_load_has_all_that_was_acknowledged_before(make_daemon, scratch):
    old, stored, done = make_daemon(), [], threading.Event()

    def write():
        while not done.is_set():
            name = f"S{len(stored)}"
            old.api.put(f"/workspaces/acme/secrets/{name}", {"value": name})
            stored.append(name)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        old.process.wait_until(lambda: len(stored) > 20, "some writes")
        acknowledged = len(stored)
        data = old.cli("backup", "-", text=False).stdout
    finally:
        done.set()
        writer.join()

    new = make_daemon(start=False)
    new.cli("restore", "-", input=data, text=False)
    names = {row["name"] for row in json.loads(new.start().cli("secret", "ls", "--json").stdout)}
    assert len(names) >= acknowledged and names == set(stored[:len(names)])


def test_a_tenant_cannot_fail_the_backup_or_reach_into_the_state(daemon, scratch):
    instance = daemon.create(shell_spec(volumes=VOLUME))
    instance.sh(f"""
        cd /data; ln -s {daemon.state} state; echo x >shut; chmod 0 shut
        mkdir dust; seq -f dust/%g 2000 | xargs truncate -s 1G
        python3 -c 'import os\nfor _ in range(300): os.mkdir("d"); os.chdir("d")'
    """)
    assert "lies too deep" in daemon.cli("backup", scratch / "backup").stderr
    names = subprocess.check_output(["tar", "-tf", scratch / "backup"], text=True).split()
    assert [re.sub(r".*/notes/", "", name) for name in names if re.search("/notes/[^d]", name)] in (
        ["shut", "state"], ["state", "shut"]
    )


def with_manifest(backup, **changes):
    plain = subprocess.check_output(["zstd", "-dc", backup])
    with tarfile.open(fileobj=io.BytesIO(plain)) as archive:
        manifest = json.dumps({**json.load(archive.extractfile("backup.json")), **changes})
    return oci.Layer(oci.file("backup.json", manifest)).tar


def test_restore_refuses_and_loses_nothing(make_daemon, scratch):
    daemon, backup, bad = make_daemon(), scratch / "backup", scratch / "bad"
    fill(daemon)
    daemon.cli("backup", backup, root=True)
    daemon.create(id="later")

    def refusal(*args):
        result = daemon.cli("restore", *args, root=True, check=False)
        assert result.returncode == 1
        return result.stderr

    assert "already using" in refusal("--replace", backup)
    daemon.stop()
    before = sorted(os.listdir(daemon.state))
    assert "--replace" in refusal(backup)

    whole = backup.read_bytes()
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    for data, words in [
        (whole[:-30], "nothing was changed"),
        (flipped, "nothing was changed"),
        (b"not a backup", "'bulkhead backup'"),
        (with_manifest(backup, version=2), "format version 2"),
    ]:
        bad.write_bytes(data)
        assert words in refusal("--replace", bad)
    assert sorted(os.listdir(daemon.state)) == before

    daemon.cli("restore", "--replace", backup, root=True)
    assert len(list(daemon.state.glob("replaced-*/state.db"))) == 1
    check(daemon.start())
    assert daemon.cli("ps", "-q").stdout == "notes\n"


def test_an_altered_backup_reaches_nothing_outside(scratch):
    state, outside, volume = scratch / "state", scratch / "outside", "data/volumes/1/notes"
    outside.mkdir()
    canary = outside / "state.db"
    canary.write_text("untouched")
    give(outside), give(canary)
    before = canary.stat()

    def restore(*members):
        manifest = oci.file("backup.json", '{"version": 1, "single_user": false}')
        tar = oci.make_tar([manifest, *members, oci.file("complete")])
        return bulkhead("restore", "--state-dir", state, "-", input=tar, text=False, check=False)

    database, link = oci.file("state/state.db"), oci.symlink(f"{volume}/link", canary)
    way_out = oci.symlink(f"{volume}/out", outside)
    link_with_data = oci.entry(f"{volume}/copy", tarfile.LNKTYPE, 0o777, b"x",
                               linkname=f"{volume}/link", pax_headers={"size": "1"})
    for members in [
        [oci.symlink("state", outside)],
        [oci.symlink("state/state.db", canary)],
        [database, oci.symlink("state/admin.token", canary)],
        [database, oci.file("state/../../../outside/state.db")],
        [database, oci.symlink("data/volumes", outside)],
        [database, oci.symlink(volume, outside)],
        [database, oci.symlink("data/volumes/./1//notes", outside)],
        [database, way_out, oci.file(f"{volume}/out/state.db")],
        [database, way_out, oci.hardlink(f"{volume}/copy", f"{volume}/out/state.db")],
        [database, oci.hardlink(f"{volume}/copy", canary)],
        [database, oci.hardlink(f"{volume}/copy", "state/state.db")],
        [database, oci.file(f"{volume}/a"), oci.hardlink("data/volumes/2/notes/a", f"{volume}/a")],
        [database, link, link_with_data],
    ]:
        result = restore(*members)
        assert result.returncode == 1 and b"nothing was changed" in result.stderr, members
        assert os.listdir(state) == ["lock"]
        assert canary.stat().st_ctime_ns == before.st_ctime_ns, members

    restore(database, link, oci.file(f"{volume}/a"),
            oci.hardlink(f"{volume}/b", f"{volume}/a")).check_returncode()
    assert (state / "volumes/1/notes/b").stat().st_nlink == 2


def test_a_failed_backup_keeps_the_one_before(scratch):
    (scratch / "backup").write_text("earlier")
    result = bulkhead("backup", "--state-dir", scratch / "none", scratch / "backup", check=False)
    assert (result.returncode, "--state-dir" in result.stderr) == (1, True)
    assert [(path.name, path.read_text()) for path in scratch.iterdir()] == [("backup", "earlier")]


def test_the_state_of_each_release_still_opens(make_daemon):
    """KEEP_STATE=1 first adds this release's. Do that once, when the release is made."""
    if os.environ.get("KEEP_STATE"):
        daemon = make_daemon()
        fill(daemon)
        daemon.stop()
        name = bulkhead("--version").stdout.split()[1] + ".tar.zst"
        kept = host.SOURCE / "tests/fixtures/releases" / name
        kept.write_bytes(daemon.cli("backup", "-", text=False).stdout)

    states = sorted(RELEASES.glob("*.tar.zst"))
    assert states
    for state in states:
        daemon = make_daemon(start=False)
        daemon.cli("restore", state)
        check(daemon.start())
