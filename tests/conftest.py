"""Fixtures for the integration and vm lanes. README.md in this folder explains them."""

import shutil
import sys
import tempfile
from pathlib import Path

import pytest

sys.dont_write_bytecode = True
pytest.register_assert_rewrite("harness")

from harness import Daemon, host, process  # noqa: E402

pytest_plugins = sorted(
    f"harness.{path.stem}"
    for path in (Path(__file__).parent / "integration/harness").glob("*_fixtures.py")
)


@pytest.fixture(scope="session", autouse=True)
def isolated_host():
    with host.isolate():
        yield


@pytest.fixture(autouse=True)
def own_processes():
    """Ends what the test started, shows its output on failure, and fails on a sanitizer report."""
    with process.scope():
        yield


@pytest.fixture
def scratch():
    """An empty directory that the test user owns and that every uid may enter."""
    path = host.give(Path(tempfile.mkdtemp(dir=host.TMP)))
    path.chmod(0o755)
    yield path
    shutil.rmtree(path, ignore_errors=True)


def daemon_factory():
    daemons = []

    def make(start=True, **options):
        daemons.append(Daemon(**options))
        return daemons[-1].start() if start else daemons[-1]

    yield make
    failures = []
    for daemon in daemons:
        try:
            daemon.close()
        except AssertionError as failure:
            failures.append(str(failure))
    assert not failures, "\n".join(failures)


@pytest.fixture
def make_daemon(scratch):
    """make_daemon(SETTING="value", ...) starts `bulkhead serve` for this test."""
    yield from daemon_factory()


@pytest.fixture(scope="module")
def make_module_daemon():
    """Like make_daemon, for module-scoped fixtures."""
    yield from daemon_factory()


@pytest.fixture
def daemon(make_daemon):
    """A daemon with default settings, for this test alone."""
    return make_daemon()


@pytest.fixture(scope="module")
def module_daemon(make_module_daemon):
    """A daemon with default settings, shared by the tests of one file."""
    return make_module_daemon()
