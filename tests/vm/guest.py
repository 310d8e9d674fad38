"""Runs pytest in a guest that has a pure cgroup v2 tree: guest.py PYTEST_ARGUMENT...

The guest's root is a scratch disk, since 9p cannot hold an overlay's upper directory. The host's
/usr, the tests and the build are shared read-only.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import machine

SOURCE = Path(__file__).resolve().parents[2]
CACHE = machine.KERNEL.parent
DEADLINE_S = 3600
FOLDERS = ("dev", "etc/ssl", "proc", "root", "run", "sbin", "sys", "tmp", "var/tmp")
ETC = (
    "alternatives", "group", "ld.so.cache", "localtime", "login.defs", "nsswitch.conf",
    "os-release", "passwd", "python3", "ssl/certs", "subgid", "subuid",
)


def shares():
    """Guest paths, and the host directories that appear there."""
    found = {
        "/usr": "/usr",
        "/kernel": machine.KERNEL,
        "/source/tests": SOURCE / "tests",
        "/build": os.environ.get("BULKHEAD_BUILD", SOURCE / "build/sanitized"),
        "/prefix": os.environ.get("BULKHEAD_PREFIX", SOURCE / "build/prefix-sanitized"),
        **{str(path): path for path in (CACHE / "tools", CACHE / "node/node_modules")},
    }
    return {target: Path(path).resolve() for target, path in found.items() if Path(path).is_dir()}


def make_root(root, targets, arguments):
    for folder in (*FOLDERS, *targets):
        (root / folder.lstrip("/")).mkdir(parents=True, exist_ok=True)
    for folder in ("tmp", "var/tmp"):
        (root / folder).chmod(0o1777)
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    for name in ETC:
        if os.path.lexists(f"/etc/{name}"):
            subprocess.run(["cp", "-a", f"/etc/{name}", root / "etc" / name], check=True)
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n::1 localhost\n")
    (root / "etc/resolv.conf").touch()
    (root / "etc/shares").write_text("".join(f"s{n} {path}\n" for n, path in enumerate(targets)))
    switches = [f"{k}={v}" for k, v in os.environ.items() if re.match("BULKHEAD_TEST_|CI$", k)]
    places = ("BULKHEAD_BUILD=/build", "BULKHEAD_PREFIX=/prefix")
    job = ["env", *places, *switches, "/usr/bin/python3", "-m", "pytest", *arguments]
    (root / "etc/job").write_text(shlex.join(job))
    shutil.copy("/bin/busybox", root)
    shutil.copy(Path(__file__).with_name("init.sh"), root / "sbin/init")


def main(arguments):
    machine.prepare_kernel()
    shared = shares()
    status = "the guest stopped before the tests ended"
    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        work = Path(name)
        make_root(work / "root", shared, arguments)
        machine.make_disk(work / "root", work / "disk")
        tags = {f"s{number}": path for number, path in enumerate(shared.values())}
        with subprocess.Popen(
            machine.command(work / "disk", tags),
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, errors="replace",
        ) as qemu:
            deadline = threading.Timer(DEADLINE_S, qemu.kill)
            deadline.daemon = True
            deadline.start()
            for line in qemu.stdout:
                if ended := re.fullmatch(r"job status (\d+)\n", line):
                    status = int(ended[1])
                else:
                    print(line, end="", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
