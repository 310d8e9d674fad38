"""Cgroups in the v2 tree that are delegated to the test user, as systemd's Delegate= would."""

import functools
import os
import tempfile
from pathlib import Path

from .host import give
from .wait import wait_for

CONTROLLERS = ("memory", "cpu", "pids")


@functools.cache
def mount_point():
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, target, kind, *_ = line.split()
        if kind == "cgroup2":
            return Path(target)
    raise AssertionError("the tests need a mounted cgroup2 file system")


def available():
    """The controllers that this host's v2 tree can hand down."""
    offered = (mount_point() / "cgroup.subtree_control").read_text().split()
    return tuple(name for name in CONTROLLERS if name in offered)


def can_enforce():
    return available() == CONTROLLERS


class Cgroup:
    """A fresh cgroup that offers `controllers`, and that the test user owns if `delegate`."""

    def __init__(self, controllers=None, delegate=True):
        self.parent = Path(tempfile.mkdtemp(prefix="bulkhead-test-", dir=mount_point()))
        self.parent.chmod(0o755)
        for name in available() if controllers is None else controllers:
            (self.parent / "cgroup.subtree_control").write_text(f"+{name}")
        self.path = self.parent / "service"
        self.path.mkdir()
        if delegate:
            for name in (".", "cgroup.procs", "cgroup.subtree_control", "cgroup.threads"):
                give(self.path / name)

    def children(self):
        """Every cgroup below this one, parents first."""
        return sorted(Path(top) for top, _, _ in os.walk(self.path))[1:]

    def pids(self):
        found = []
        for group in (self.path, *self.children()):
            try:
                found += map(int, (group / "cgroup.procs").read_text().split())
            except OSError:
                pass  # removed since it was listed
        return found

    def remove(self):
        (self.parent / "cgroup.kill").write_text("1")
        events = self.parent / "cgroup.events"
        wait_for(lambda: "populated 0" in events.read_text(), "the cgroup to empty")
        for group in (*reversed(self.children()), self.path, self.parent):
            group.rmdir()
