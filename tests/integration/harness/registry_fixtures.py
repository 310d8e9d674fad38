"""Fixtures for tests that pull images."""

import tempfile
from pathlib import Path

import pytest

from . import host
from .registry import Authority, MockRegistry


@pytest.fixture(scope="session")
def authority(isolated_host):
    """A CA for BULKHEAD_REGISTRY_CA. Its `localhost` is a certificate for the test's servers."""
    directory = Path(tempfile.mkdtemp(dir=host.TMP))
    directory.chmod(0o755)
    made = Authority(directory)
    made.localhost = made.issue("localhost", "DNS:localhost,IP:127.0.0.1")
    return made


@pytest.fixture
def make_mock(authority):
    """make_mock() serves TLS as localhost; make_mock(certificate=None) serves plain HTTP."""
    mocks = []

    def make(certificate=authority.localhost, **options):
        mocks.append(MockRegistry(certificate, **options))
        return mocks[-1]

    yield make
    for mock in mocks:
        mock.close()
