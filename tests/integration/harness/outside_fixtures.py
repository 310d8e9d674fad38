import subprocess
import tempfile
from pathlib import Path

import pytest

from . import host
from .daemon import shell_spec
from .outside import Outside


@pytest.fixture(scope="module")
def outside():
    """Other machines, and a name server for the host. Ask for it before any daemon."""
    with Outside() as world:
        yield world


class Dialler:
    """fixtures/dial.c, for both C libraries. The daemon must allow mounts of `directory`."""

    def __init__(self):
        self.directory = Path(tempfile.mkdtemp(dir=host.TMP))
        self.directory.chmod(0o755)
        for libc, compiler in (("glibc", ["cc"]), ("musl", ["musl-gcc", "-static"])):
            subprocess.run([*compiler, host.FIXTURES / "dial.c", "-o", self.directory / libc],
                           check=True)

    def spec(self, **fields):
        return shell_spec(mounts=[{"source": str(self.directory), "target": "/dial"}], **fields)

    @staticmethod
    def many(instance, targets, libc="glibc"):
        """The answer of each (host, port), or "-" and why there was none."""
        words = " ".join(f"{name} {port}" for name, port in targets)
        return instance.sh(f"/dial/{libc} {words}").stdout.splitlines()

    def __call__(self, instance, name, port, libc="glibc"):
        return self.many(instance, [(name, port)], libc)[0]


@pytest.fixture(scope="session")
def dial():
    return Dialler()
