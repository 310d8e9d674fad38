"""Disk limits, the floor of free space, volumes and read-only roots."""

import contextlib
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import TMP, McpError, give, shell_spec, wait_for

MIB = 1 << 20


@pytest.fixture(scope="module")
def daemon(make_module_daemon):
    return make_module_daemon()


@pytest.fixture
def small_disk():
    """A real ext4 of 400 MiB, mounted for this pytest process alone."""
    with tempfile.TemporaryDirectory(dir=TMP) as name:
        image, target = Path(name, "image"), Path(name, "disk")
        Path(name).chmod(0o755)
        target.mkdir()
        subprocess.run(["mke2fs", "-q", "-t", "ext4", "-m0", "-b4096", image, "400M"], check=True)
        subprocess.run(["mount", "-o", "loop", image, target], check=True)
        try:
            yield give(target)
        finally:
            subprocess.run(["umount", "--lazy", target], check=True)


def limited(limit, **fields):
    return shell_spec(resources={"disk_limit": limit}, **fields)


def volume(name, target="/data"):
    return [{"name": name, "target": target}]


def fill(directory, mebibytes):
    """A script that writes steadily, in files that are each far below any limit."""
    return f"for i in $(seq {mebibytes // 4}); do head -c 4M /dev/zero >{directory}/$i; done"


def stopped_by(instance, script):
    """Runs a script that must get its instance stopped, and returns the reason given."""
    with contextlib.suppress(McpError):
        instance.sh(f"{script}; sleep 50", check=False)
    return instance.wait_status("error")["error"]


def held_mebibytes(path):
    return int(subprocess.check_output(["du", "-sm", path]).split()[0])


def test_a_filler_is_stopped_and_the_database_goes_on(small_disk, make_daemon):
    daemon = make_daemon(BULKHEAD_STATE_DIR=small_disk / "state")
    modest = daemon.create(limited("64m"), workspace="modest")
    modest.sh(fill("~", 48))
    filler = daemon.create(limited("64m"), workspace="greedy")

    reason = stopped_by(filler, fill("~", 400))
    assert "disk limit of 64m" in reason and "resources.disk_limit" in reason

    assert modest.sh("ls ~ | wc -l").stdout == "12\n"
    filler.delete()
    later = daemon.create()
    daemon.restart()
    later.wait_status("running")


def test_the_overshoot_of_a_fast_writer_is_measured(make_daemon):
    # Two writers, which start after a silence long enough for the watcher to slow down.
    script = """sleep 2.5; for writer in a b; do python3 -c '
import sys
block = bytes(1 << 20)
for number in range(32):
    with open(f"{sys.argv[1]}{number}", "wb", buffering=0) as file:
        for _ in range(32):
            file.write(block)' ~/$writer & done; wait"""
    overshoots = []
    for _ in range(20 if os.environ.get("BULKHEAD_TEST_LONG") else 1):
        daemon = make_daemon()
        filler = daemon.create(limited("64m"))
        before = held_mebibytes(daemon.state)
        assert "disk limit of 64m" in stopped_by(filler, script)
        overshoots.append(held_mebibytes(daemon.state) - before - 64)
        daemon.close()
    print(f"overshoots in MiB: {sorted(overshoots)}")
    assert max(overshoots) < 2048 - 64, "it wrote all that it had"


def test_one_file_cannot_pass_the_limit_or_be_reserved(daemon):
    instance = daemon.create(limited("16m"))
    instance.sh("truncate -s 16M ~/sparse")
    assert instance.sh("truncate -s 17M ~/sparse", check=False).returncode != 0

    reserved = instance.sh("fallocate --keep-size -l 1G ~/sparse", check=False)
    assert reserved.returncode == 1 and "supported" in reserved.stderr
    assert instance.sh("du -k ~/sparse").stdout.split()[0] == "0"
    instance.sh("fallocate --posix -l 1M ~/written")


@pytest.mark.parametrize("script", [
    pytest.param(fill("/data", 24), id="volume"),
    pytest.param(f"{fill('/data', 12)}; {fill('~', 12)}", id="volume-and-home"),
    pytest.param(f"mkdir ~/d; cd ~/d; chmod 300 .; {fill('.', 24)}", id="unreadable"),
    pytest.param("cd ~; seq 6000 | xargs touch", id="empty-files"),
    pytest.param(
        "; ".join(f"exec {n}>~/f; rm ~/f; head -c 4M /dev/zero >&{n}" for n in range(3, 9)),
        id="unlinked",
    ),
])
def test_everything_that_it_holds_counts(daemon, request, script):
    instance = daemon.create(limited("16m", volumes=volume(request.node.callspec.id)))
    assert "disk limit of 16m" in stopped_by(instance, script)


def test_links_and_rewrites_do_not_count(daemon):
    instance = daemon.create(limited("16m"))
    instance.sh("""
        cd; ln -s /usr usr
        for i in $(seq 10); do head -c 8M /dev/zero >file; done
        for i in $(seq 10); do ln file link$i; done
        head -c 2M /dev/zero >last
    """)

    def measured():
        description = daemon.api.get(f"/instances/{instance.id}?usage=1", expect=200).json
        return description["usage"]["disk_bytes"] >= 10 * MIB and description

    description = wait_for(measured)
    assert description["usage"]["disk_bytes"] < 11 * MIB and description["status"] == "running"


def test_a_tree_too_deep_to_measure_is_not_a_way_round(daemon):
    instance = daemon.create(limited("16m"))
    assert "nest too deeply" in stopped_by(instance, f"mkdir -p ~/{'d/' * 200}")


def test_a_higher_limit_brings_a_stopped_instance_back(daemon):
    instance = daemon.create(limited("8m"), id="raised")
    stopped_by(instance, "head -c 6M /dev/zero >~/a; head -c 6M /dev/zero >~/b")
    daemon.api.put("/instances/raised", {"json_spec": limited("32m")}, expect=200)
    instance.wait_status("running")
    assert instance.sh("stat -c %s ~/a").stdout == f"{6 * MIB}\n"


def test_limits_outlive_the_watcher(daemon):
    def watchers():
        return [pid for pid in daemon.pids("bulkhead")
                if Path(f"/proc/{pid}/comm").read_text() == "bulkhead-disk\n"]

    instance = daemon.create(limited("8m"))
    (watcher,) = watchers()
    os.kill(watcher, signal.SIGKILL)
    assert "disk limit of 8m" in stopped_by(instance, fill("~", 16))


def test_the_largest_writer_is_stopped_at_the_floor(small_disk, make_daemon):
    daemon = make_daemon(BULKHEAD_STATE_DIR=small_disk / "state", BULKHEAD_DISK_FLOOR="200m")
    hoarder = daemon.create(shell_spec(), workspace="hoarder")
    hoarder.sh(fill("~", 100))
    wait_for(lambda: daemon.api.get(f"/instances/{hoarder.id}?usage=1")
             .json["usage"]["disk_bytes"] >= 100 * MIB)
    writer = daemon.create(shell_spec(), workspace="writer")

    # A file that is only mapped has neither a name nor an fd, so no measurement finds it.
    reason = stopped_by(writer, """cd; python3 -c '
import ctypes, os, time
while True:
    fd = os.open("f", os.O_CREAT | os.O_RDWR)
    os.unlink("f")
    ctypes.CDLL(None).mmap(None, 4096, 1, 1, fd, 0)
    os.write(fd, bytes(2 << 20))
    os.close(fd)
    time.sleep(0.01)'""")
    assert "nearly full" in reason and "BULKHEAD_DISK_FLOOR" in reason
    assert hoarder.sh("ls ~ | wc -l").stdout == "25\n"
    daemon.create()


def test_a_volume_outlives_its_instance_and_belongs_to_its_workspace(daemon):
    spec = shell_spec(volumes=volume("notes"))
    first = daemon.create(spec, id="keeper", workspace="acme")
    first.sh("echo mine >/data/note; echo passing >~/note")
    first.delete()

    stranger = daemon.create(spec, workspace="rival")
    assert stranger.sh("ls -A /data").stdout == ""
    stranger.sh("echo theirs >/data/note")
    for name in ("../0/notes", "acme/notes", "..", "/etc", ""):
        daemon.post_instance(shell_spec(volumes=volume(name)), workspace="rival", expect=400)

    second = daemon.create(spec, id="keeper", workspace="acme")
    assert second.sh("cat /data/note; ls -A ~").stdout == "mine\n"


def test_a_read_only_root_leaves_home_tmp_and_volumes_writable(daemon):
    daemon.create(shell_spec()).sh("touch /var/file")
    instance = daemon.create(shell_spec(read_only=True, volumes=volume("beside-read-only")))
    assert "Read-only file system" in instance.sh("touch /var/file", check=False).stderr
    instance.sh("touch ~/file /tmp/file /data/file")
