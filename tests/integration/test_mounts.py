"""What a sandbox on the host base sees of the host: the base, mounts and toolchains."""

import os
import re
import shutil
import subprocess
import threading

import pytest

from harness import PREFIX, bulkhead, example_spec, run, shell_spec
from harness.host import bind, give

# Every mount of the host base, with the options that it must have. Those marked "?" exist only
# where the host has such a file.
MOUNT_TABLE = """
    /                       rw,nosuid,nodev
    /usr                    ro,nosuid,nodev
    /usr/.+               ? ro,nosuid,nodev
    /(s?bin|lib|lib32|lib64) ? ro,nosuid,nodev
    /etc/(alternatives|chromium.d|crypto-policies|fonts|java.*|ld.so.cache) ? ro,nosuid,nodev
    /etc/(localtime|mime.types|os-release|protocols|services)               ? ro,nosuid,nodev
    /etc/(ca-certificates/extracted|pki/ca-trust/extracted|pki/tls/certs)   ? ro,nosuid,nodev
    /etc/ssl/(cert.pem|certs|openssl.cnf)                                   ? ro,nosuid,nodev
    /tmp                    rw,nosuid,nodev
    /sys/devices/system/cpu ro,nosuid,nodev,noexec
    /sys/fs/cgroup        ? ro,nosuid,nodev,noexec
    /proc                   rw,nosuid,nodev,noexec
    /proc/sys               ro,nosuid,nodev,noexec
    /proc/(acpi|asound|interrupts|key-users|keys|latency_stats|sched_debug|scsi) ro
    /dev                    ro,nosuid,nodev,noexec
    /dev/(null|zero|full|random|urandom|tty) ro,nosuid,noexec
    /dev/pts                rw,nosuid,noexec
    /dev/shm                rw,nosuid,nodev
"""
DEVICES = "fd full null ptmx pts random shm stderr stdin stdout tty urandom zero".split()


@pytest.fixture(scope="module")
def shared(make_module_daemon, module_scratch):
    """A daemon whose workspaces may mount what is under `shared.granted`."""
    granted = module_scratch / "granted"
    granted.mkdir(mode=0o755)
    daemon = make_module_daemon(BULKHEAD_HOST_MOUNTS=granted)
    daemon.granted = granted
    return daemon


@pytest.fixture(scope="module")
def module_scratch(make_module_daemon):
    return make_module_daemon(start=False).directory


@pytest.fixture(scope="module")
def shell(shared):
    return shared.create(shell_spec(), id="plain")


@pytest.fixture
def source(shared, request):
    """A directory with one file, that any workspace may mount and write to."""
    directory = shared.granted / re.sub(r"\W", "_", request.node.name)
    directory.mkdir()
    directory.chmod(0o777)
    (directory / "file").write_text("from the host\n")
    return directory


def mount(source, target, **fields):
    return {"source": str(source), "target": target, **fields}


def refusal(daemon, *mounts):
    reply = daemon.post_instance(example_spec(mounts=list(mounts)))
    assert reply.status >= 400, reply.text
    return reply.text


def test_the_mount_table_is_the_listed_one(shell):
    rules = [line.split() for line in MOUNT_TABLE.strip().splitlines()]
    unseen = {rule[0] for rule in rules if "?" not in rule}
    for line in shell.sh("cat /proc/self/mountinfo").stdout.splitlines():
        point, options = line.split()[4:6]
        rule = next((rule for rule in rules if re.fullmatch(rule[0], point)), None)
        assert rule and set(rule[-1].split(",")) <= set(options.split(",")), line
        assert "shared:" not in line
        unseen.discard(rule[0])
    assert not unseen


def test_dev_is_exact_and_works(shell):
    assert shell.sh("ls -A /dev").stdout.split() == DEVICES
    assert shell.sh("echo x >/dev/null; head -c 3 /dev/urandom | wc -c").stdout == "3\n"
    shell.sh("! chmod 0 /dev/null && ! touch /dev/new")
    assert shell.sh("cat /proc/interrupts").stdout == "" != open("/proc/interrupts").read()


def test_a_server_can_open_its_own_stdio(shared):
    script = 'echo reopened >/dev/stderr && exec "$0" </dev/stdin >/dev/stdout'
    instance = shared.create({
        "type": "command", "command": "sh", "args": ["-c", script, "/example"],
        "mounts": [mount(shutil.copy(example_spec()["command"], shared.granted), "/example")],
    })
    assert instance.mcp.text("echo", {"message": "hi"}) == "hi"
    assert "reopened" in shared.cli("logs", instance.id).stdout


def test_nothing_else_of_the_host_is_there(shared, shell):
    hidden = ["/etc/shadow", "/etc/subuid", "/root", "/var/lib", "/etc/ssl/private", shared.state]
    for path in hidden:
        assert os.path.exists(path)
        shell.sh(f"! test -e {path}")
    assert shell.sh("ls /home; ls /sys").stdout.split() == ["sandbox", "devices", "fs"]
    shell.sh("! touch /usr/new")


def test_the_usual_files_are_what_programs_expect(shell):
    assert shell.sh("id -un; id -gn; hostname; pwd; echo ~").stdout.split() == [
        "sandbox", "sandbox", "plain", "/home/sandbox", "/home/sandbox",
    ]
    shell.sh("getent hosts localhost && getent hosts plain && test -s /etc/resolv.conf")
    shell.sh("test -s /etc/ssl/certs/ca-certificates.crt && awk 'BEGIN {}' && . /etc/os-release")


@pytest.mark.parametrize("read_only", [False, True])
def test_home_and_tmp_take_programs(shared, read_only):
    instance = shared.create(shell_spec(read_only=read_only))
    for directory in ("~/.cache", "~/.npm", "~/.local/share", "/tmp", "/dev/shm"):
        instance.sh(f"mkdir -p {directory} && cp /bin/true {directory} && {directory}/true")
    assert (instance.sh("touch /new", check=False).returncode != 0) == read_only

    shared.cli("restart", instance.id)
    instance.sh("~/.cache/true && ! test -e /tmp/true")
    shared.create(shell_spec()).sh("! test -e ~/.cache")


def test_a_mount_is_read_only_unless_asked(shared, source):
    instance = shared.create(shell_spec(mounts=[
        mount(source / "file", "/rw/inner/single"), mount(source, "/ro"),
        mount(source, "/rw", writable=True), mount(source, "/tmp/under tmp,:"),
    ]))
    assert instance.sh("cat /ro/file /rw/inner/single '/tmp/under tmp,:/file'").stdout == (
        "from the host\n" * 3
    )
    assert "Read-only" in instance.sh("touch /ro/new", check=False).stderr
    instance.sh("echo written >/rw/new")
    assert (source / "new").read_text() == "written\n"


def test_mounts_below_a_source_are_read_only_too(shared, source):
    """The host's mounts are private here, so a daemon sees only those made before it prepares."""
    below = source / "below"
    below.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=777", "tmpfs", below], check=True)
    try:
        (below / "file").write_text("below\n")
        script = "cat; cat /m/below/file; touch /m/below/new 2>&1; true"
        seen = bulkhead("run", "--stdio", "--mount", f"{source}:/m", "--", "sh", "-c", script)
    finally:
        subprocess.run(["umount", below], check=True)
    assert seen.stdout.startswith("below\n") and "Read-only" in seen.stdout


def test_git_accepts_a_mounted_repository(shared, source):
    subprocess.run(["git", "init", "-q", source], check=True)
    instance = shared.create(shell_spec(mounts=[mount(source, "/repo")]))
    assert instance.sh("git -C /repo status --short").stdout == "?? file\n"


def test_a_source_cannot_leave_its_grant(shared, source):
    (source / "inner").symlink_to("file")
    (source / "absolute").symlink_to("/etc")
    (source / "climbing").symlink_to("../../..")
    shared.create(shell_spec(mounts=[mount(source / "inner", "/m")])).sh("grep host /m")
    for name in ("absolute", "climbing"):
        assert f"leads out of {shared.granted}" in refusal(shared, mount(source / name, "/m"))


def test_a_source_is_not_reached_through_another_workspaces_directory(shared, source):
    theirs = shared.create(shell_spec(mounts=[mount(source, "/m", writable=True)]), workspace="a")
    theirs.sh("mkdir -m 700 /m/private && echo secret >/m/private/file")
    spec = shell_spec(mounts=[mount(source / "private/file", "/m")])

    assert shared.create(spec, workspace="a").sh("cat /m").stdout == "secret\n"
    reply = shared.post_instance(spec, workspace="b")
    assert reply.status >= 400 and "search permission" in reply.text


def test_a_source_is_reached_through_the_accounts_own_directory(shared, source):
    give(source).chmod(0o700)
    shared.create(shell_spec(mounts=[mount(source / "file", "/m")])).sh("grep host /m")


def test_a_wrong_mount_names_its_fix(shared, source):
    os.mkfifo(source / "fifo")
    (source / "closed").mkdir(mode=0o700)
    (source / "readable").mkdir(mode=0o755)
    assert "does not exist" in refusal(shared, mount(source / "absent", "/m"))
    assert "not a directory, a file" in refusal(shared, mount(source / "fifo", "/m"))
    assert "add the file's name" in refusal(shared, mount(source / "file", "/etc"))
    assert "only on a directory" in refusal(shared, mount(source, "/etc/hosts"))
    assert "parent is read-only" in refusal(shared, mount(source, "/usr/absent"))
    assert "/proc" in refusal(shared, mount(source, "/proc/sys"))
    assert "cannot read it" in refusal(shared, mount(source / "closed", "/m"))

    writable = mount(source / "readable", "/m", writable=True)
    uid = re.search(r"host uid (\d+), which cannot write", refusal(shared, writable)).group(1)
    os.chown(source / "readable", int(uid), 0)
    shared.create(shell_spec(mounts=[writable])).sh("touch /m/new")


def test_a_target_that_keeps_changing_cannot_reach_the_host(shared, source):
    canary = source.with_name("canary")
    canary.mkdir()
    canary.chmod(0o777)
    spec = shell_spec(mounts=[mount(source, "/m", writable=True), mount(source, "/m/swap/point")])
    (source / "directory").mkdir()
    (source / "directory").chmod(0o777)
    done = threading.Event()

    def swap():
        while not done.wait(0.0002):
            for target in (canary, "directory", "../" * 12 + str(canary)):
                (source / "next").symlink_to(target)
                (source / "next").rename(source / "swap")

    (source / "swap").symlink_to("directory")
    shared.create(spec).sh("test -f /m/directory/point/file")
    swapper = threading.Thread(target=swap)
    swapper.start()
    try:
        for _ in range(15):
            shared.post_instance(example_spec(mounts=spec["mounts"]))
    finally:
        done.set()
        swapper.join()
    assert list(canary.iterdir()) == [] and not canary.is_mount()


@pytest.mark.parametrize("target", ["/", "/proc", "/dev"])
def test_a_link_cannot_put_a_mount_on_the_sandboxs_own(shared, source, target):
    (source / "link").symlink_to(target)
    text = refusal(shared, mount(source, "/m"), mount(source, "/m/link"))
    assert "link" in text


def test_a_mounted_home_does_not_show_our_own_files(scratch):
    (scratch / "notes").write_text("mine\n")
    script = "cat; cat /m/notes; find /m -name '*.db' -o -type s -o -name images; touch /m/new"
    seen = bulkhead(
        "run", "--stdio", "--mount", f"{scratch}:/m:rw", "--", "sh", "-c", script,
        env={"HOME": scratch},
    )
    assert seen.stdout == "mine\n" and list(scratch.rglob("images"))
    assert (scratch / "new").stat().st_uid == scratch.stat().st_uid

    for whole in ("/", "/proc", "/sys/kernel"):
        result = bulkhead("run", "--stdio", "--mount", f"{whole}:/m", "--", "cat", check=False)
        assert result.returncode != 0 and "never shown" in result.stderr


def test_a_toolchain_comes_without_the_home_around_it(make_daemon, scratch):
    prefix = scratch / ".nvm/versions/node/v22"
    (prefix / "lib").mkdir(parents=True)
    (prefix / "bin").mkdir()
    shutil.copy(PREFIX / "libexec/bulkhead/hello-mcp", prefix / "lib/real")
    (prefix / "bin/server").symlink_to("../lib/real")
    (scratch / ".npmrc").write_text("token")
    give(scratch).chmod(0o700)

    daemon = make_daemon(HOME=scratch, PATH=f"{prefix}/bin:/usr/bin")
    instance = daemon.create({"type": "command", "command": "server"})
    script = f"ls -A {scratch}; touch {prefix}/lib/new 2>&1; true"
    seen = daemon.cli("exec", instance.id, "--", "sh", "-c", script).stdout
    assert seen.startswith(".nvm\n") and "Read-only" in seen

    run(["cp", prefix / "lib/real", scratch / "private"])
    reply = daemon.post_instance({"type": "command", "command": str(scratch / "private")})
    assert reply.status >= 400


def test_a_checkout_cannot_link_the_home_into_its_toolchain(scratch):
    checkout = scratch / "checkout"
    (checkout / "bin").mkdir(parents=True)
    (checkout / "lib").mkdir()
    (checkout / "lib/own").write_text("own\n")
    (checkout / "share").symlink_to("..")
    (scratch / "secret").write_text("secret\n")
    server = checkout / "bin/server"
    server.write_text(f"#!/bin/sh\ncat; cd {checkout}; cat lib/own share/secret; true\n")
    server.chmod(0o755)
    assert bulkhead("run", "--stdio", "--", server).stdout == "own\n"


def test_our_own_files_are_hidden_in_the_host_base(scratch):
    (scratch / "notes").touch()
    bind(scratch, "/usr/local/src")
    try:
        seen = bulkhead(
            "run", "--stdio", "--", "sh", "-c", "cat; cd /usr/local/src; find notes data",
            env={"BULKHEAD_DATA_DIR": "/usr/local/src/data"},
        )
    finally:
        subprocess.run(["umount", "/usr/local/src"], check=True)
    assert seen.stdout == "notes\ndata\n" and list((scratch / "data").iterdir())
