"""An image's files are hostile: whatever they are, building the root stays inside it."""

import os
import stat

import pytest

from harness import images, oci
from harness.oci import Layer, directory, fifo, file, symlink

DEVICES = "fd full null ptmx pts random shm stderr stdin stdout tty urandom zero".split()


class Canary:
    """A directory and a file of the host that anyone could change, if they could reach them."""

    def __init__(self, path):
        self.directory, self.file = path, path / "file"
        path.mkdir()
        self.file.write_text("canary\n")
        path.chmod(0o777)
        self.file.chmod(0o666)

    def check(self):
        assert os.listdir(self.directory) == ["file"] and not self.directory.is_mount()
        status = self.file.stat()
        assert (stat.S_IMODE(status.st_mode), status.st_uid) == (0o666, 0)
        assert self.file.read_text() == "canary\n"


@pytest.fixture(scope="module")
def shared(make_module_daemon):
    granted = make_module_daemon(start=False).directory
    (granted / "data").mkdir()
    (granted / "data/mounted").touch()
    daemon = make_module_daemon(BULKHEAD_HOST_MOUNTS=granted)
    daemon.source = str(granted / "data")
    return daemon


@pytest.fixture
def canary(scratch):
    scratch.chmod(0o755)
    canary = Canary(scratch / "canary")
    yield canary
    canary.check()


def start(daemon, *entries, fields=None, **config):
    return images.start(daemon, oci.runnable(Layer(*entries), **config), **(fields or {}))


def post(daemon, *entries, fields=None, **config):
    reference = images.load(daemon, oci.runnable(Layer(*entries), **config))
    return daemon.post_instance(images.image_spec(reference, **(fields or {})))


@pytest.mark.parametrize("name", ["proc", "sys"])
def test_proc_and_sys_must_be_directories(shared, canary, name):
    for entry in (symlink(name, canary.directory), file(name)):
        reply = post(shared, entry)
        assert reply.status >= 400 and f"/{name} is a link or a file" in reply.text
    for mended in (directory(name), oci.whiteout(name)):
        images.start(shared, oci.runnable(Layer(file(name)), Layer(mended)))


@pytest.mark.parametrize("kind", ["link", "file"])
def test_the_image_has_no_say_in_dev_or_tmp(shared, canary, kind):
    entries = [
        symlink(name, canary.directory) if kind == "link" else file(name) for name in ("dev", "tmp")
    ]
    instance = start(shared, *entries)
    assert images.shell(instance, "stat -c %F /proc /sys /dev /tmp") == "directory\n" * 4
    assert images.shell(instance, "cat /proc/1/comm; touch /tmp/new") == "bulkhead-init\n"
    assert images.shell(instance, "ls /dev").split() == DEVICES


def test_the_images_devices_are_not_used(shared, canary):
    instance = start(
        shared, directory("dev"), symlink("dev/null", canary.file),
        symlink("dev/console", canary.file), symlink("dev/shm", canary.directory),
    )
    assert images.shell(instance, "echo x >/dev/null; touch /dev/shm/x; cat /proc/keys") == ""
    assert images.shell(instance, "ls /dev").split() == DEVICES


def test_what_the_instance_left_in_their_place_fails_the_launch(shared, canary):
    before = set(shared.state.glob("sandboxes/*/*/upper"))
    instance = start(shared, file("plain"))
    (upper,) = set(shared.state.glob("sandboxes/*/*/upper")) - before
    (upper / "proc").symlink_to(canary.directory)
    result = shared.cli("restart", instance.id, check=False)
    assert result.returncode != 0 and "proc is a link" in result.stderr
    instance.delete()


@pytest.mark.parametrize("field", ["mounts", "volumes"])
def test_a_target_resolves_inside_the_root(shared, canary, field):
    what = {"source": shared.source} if field == "mounts" else {"name": "linked"}
    fields = {field: [{**what, "target": "/link/point"}]}

    instance = start(shared, directory("real"), symlink("link", "../../real"), fields=fields)
    assert " /real/point " in images.shell(instance, "cat /proc/mounts")
    for target in (canary.directory, "../" * 12 + str(canary.directory)):
        reply = post(shared, symlink("link", target), fields=fields)
        assert reply.status >= 400 and "link to nowhere" in reply.text


def test_home_and_the_working_directory_resolve_inside_the_root(shared, canary):
    for config in ({"WorkingDir": "/link/new"}, {"Env": ["HOME=/link/new"]}):
        reply = post(shared, symlink("link", canary.directory), **config)
        assert reply.status >= 400 and "link to nowhere" in reply.text
    assert images.shell(start(shared, file("x"), WorkingDir="/made/here"), "pwd") == "/made/here\n"


@pytest.mark.parametrize("kind", ["link", "fifo", "huge"])
def test_etc_files_of_any_kind_do_no_harm(shared, canary, kind):
    make = {
        "link": lambda name: symlink(name, canary.file),
        "fifo": fifo,
        "huge": lambda name: file(name, bytes(5 << 20)),
    }[kind]
    names = ("passwd", "group", "resolv.conf", "hosts", "hostname")
    instance = start(shared, *(make(f"etc/{name}") for name in names), User="1234:1234")
    files = ["/etc/resolv.conf", "/etc/hosts", "/proc/self/status"]
    seen = shared.cli("exec", instance.id, "--", "cat", *files).stdout
    assert seen.startswith("nameserver ") and "localhost" in seen and "Uid:\t1234" in seen


def test_a_user_is_added_once_and_only_if_missing(shared):
    passwd = file("etc/passwd", "root:x:0:0::/root:/bin/sh\nnode:x:1000:1000::/home/node:/bin/sh")
    broken = [file("etc/nsswitch.conf", "passwd: evil\n"), file("lib/libnss_evil.so.2", "junk")]

    known = start(shared, passwd, *broken, User="node")
    assert images.shell(known, "id -u; cat /etc/passwd") == "1000\n" + passwd[1].decode()

    unknown = start(shared, passwd, User="77")
    shared.cli("restart", unknown.id)
    assert images.shell(unknown, "cat /etc/passwd").splitlines()[2:] == [
        "sandbox:x:77:0::/home/sandbox:/bin/sh"
    ]


def test_a_read_only_root_keeps_the_images_home_writable(shared):
    instance = start(
        shared, file("home/app/.profile", "kept\n"), fields={"read_only": True},
        User="77", Env=["HOME=/home/app"],
    )
    script = "echo more >>~/.profile; cat ~/.profile; stat -c %u ~; touch /home/new 2>&1; true"
    kept, more, owner, refused = images.shell(instance, script).splitlines()
    assert (kept, more, owner) == ("kept", "more", "77") and "Read-only" in refused


def test_a_new_volume_copies_the_images_files_and_follows_no_link(shared, canary):
    entries = [
        file("app/bin/tool", "tool\n", 0o755), symlink("app/out", canary.directory),
        symlink("app/secret", canary.file), fifo("app/pipe"),
    ]
    fields = {"volumes": [{"name": "seeded", "target": "/app"}]}
    script = "cat /app/bin/tool; stat -c '%n %F %a %u' /app/* /app/bin/*; echo new >/app/bin/tool"
    assert images.shell(start(shared, *entries, fields=fields), script).splitlines() == [
        "tool", "/app/bin directory 755 0", "/app/out symbolic link 777 0",
        "/app/secret symbolic link 777 0", "/app/bin/tool regular file 755 0",
    ]
    assert images.shell(start(shared, *entries, fields=fields), "cat /app/bin/tool") == "new\n"


def test_a_volume_that_would_not_fit_leaves_nothing(shared):
    fields = {"volumes": [{"name": "large", "target": "/app"}], "resources": {"disk_limit": "16m"}}
    reply = post(shared, file("app/large", bytes(17 << 20)), fields=fields)
    assert reply.status >= 400 and "raise resources.disk_limit" in reply.text
    assert not [*shared.state.glob("volumes/*/large"), *shared.state.glob("volumes/*/.new-*")]


def test_the_images_stop_signal_is_used(shared):
    script = f"trap 'echo heard >~/note; exit' USR1; {oci.SERVER}; while :; do sleep 1; done"
    instance = start(shared, file("x"), Cmd=["sh", "-c", script], StopSignal="SIGUSR1")
    shared.cli("restart", instance.id)
    assert images.shell(instance, "cat ~/note") == "heard\n"
    instance.delete()
