"""The host as a test sees it: a network with no way out, and paths that the test user can read.

A checkout often lies in a closed home directory, so each pytest process mounts what the product
needs at the fixed paths below, in a mount namespace of its own.
"""

import contextlib
import ctypes
import functools
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

USER = "bulkhead-test"
SOURCE = Path(__file__).resolve().parents[3]
CACHE = Path("/var/tmp/bulkhead-test")

TOOLS = CACHE / "tools/bin"
NODE_MODULES = CACHE / "node/node_modules"
PREFIX = CACHE / "prefix"
BUILD = CACHE / "build"
TESTS = CACHE / "node/tests"  # beside node_modules, so that scripts here can import from it
TMP = CACHE / "tmp"

FIXTURES = TESTS / "fixtures"
BULKHEAD = PREFIX / "bin/bulkhead"
EXAMPLE = PREFIX / "libexec/bulkhead/hello-mcp"

CLONE_NEWNS = 0x00020000
CLONE_NEWNET = 0x40000000


@functools.cache
def user():
    """The passwd entry of the account that runs the product."""
    return pwd.getpwnam(USER)


def give(path):
    """Makes the test user the owner of path, and returns it."""
    os.chown(path, user().pw_uid, user().pw_gid)
    return path


def tree(directory):
    """Every path below a directory. Unlike rglob(), it bears with one that is being emptied."""
    return [Path(parent, name) for parent, folders, files in os.walk(directory)
            for name in folders + files]


def require_tool(name):
    """The path of a program that not every distribution packages. Only CI must have them all."""
    path = shutil.which(name, path=f"{TOOLS}:/usr/local/bin:/usr/bin")
    if not path:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{name} is not installed; scripts/test installs it if micromamba is on PATH")
    return Path(path)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def bind(source, target, read_only=False):
    """Mounts source on target, for this pytest process and its children only."""
    options = "bind,ro" if read_only else "bind"
    subprocess.run(["mount", "-o", options, source, target], check=True)


def check_prepared(prefix):
    if os.geteuid() != 0:
        pytest.exit("the tests make namespaces and switch user: run them as root", 2)
    try:
        user()
    except KeyError:
        pytest.exit(f"there is no account {USER}: scripts/test creates it", 2)
    if not prefix.is_dir():
        pytest.exit(f"nothing is installed in {prefix}: run scripts/test or set BULKHEAD_PREFIX", 2)


@contextlib.contextmanager
def isolate():
    prefix = Path(os.environ.get("BULKHEAD_PREFIX", SOURCE / "build/prefix-sanitized")).resolve()
    build = Path(os.environ.get("BULKHEAD_BUILD", SOURCE / "build/sanitized")).resolve()
    check_prepared(prefix)

    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNS | CLONE_NEWNET) != 0:
        pytest.exit(f"unshare: {os.strerror(ctypes.get_errno())}", 2)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            del os.environ[name]

    os.umask(0o022)
    for directory in (PREFIX, BUILD, TESTS, TMP):
        directory.mkdir(parents=True, exist_ok=True)
    private = tempfile.mkdtemp(prefix="tmp-", dir=CACHE)
    os.chmod(private, 0o1777)
    try:
        bind(private, TMP)
        bind(prefix, PREFIX, read_only=True)
        bind(build, BUILD, read_only=True)
        bind(SOURCE / "tests", TESTS, read_only=True)
        yield
    finally:
        subprocess.run(["umount", "--lazy", TMP])
        subprocess.run(["rm", "-rf", "--one-file-system", private])
