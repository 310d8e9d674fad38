"""Putting images into a daemon, and looking at its store and into its sandboxes."""

import itertools
import json
import os

import pytest

from . import oci
from .wait import wait_for

LONG = bool(os.environ.get("BULKHEAD_TEST_LONG"))
long_only = pytest.mark.skipif(not LONG, reason="slow; set BULKHEAD_TEST_LONG=1")
numbers = itertools.count(1)


def try_import(daemon, image, reference=None):
    """Returns the finished command, with the reference as an attribute."""
    reference = reference or f"test/image-{next(numbers)}:1"
    path = daemon.directory / f"import-{next(numbers)}.tar"
    path.write_bytes(oci.layout_tar(only=image))
    result = daemon.cli("image", "import", path, reference, check=False)
    path.unlink()
    result.reference = reference
    return result


def load(daemon, image, reference=None):
    """Imports the image, and returns its reference."""
    result = try_import(daemon, image, reference)
    assert result.returncode == 0, result.stderr
    return result.reference


def image_spec(reference, **fields):
    return {"type": "docker", "image": reference, **fields}


def start(daemon, image, workspace="default", **fields):
    return daemon.create(image_spec(load(daemon, image), **fields), workspace=workspace)


def shell(instance, script, **options):
    """Runs a script in an instance of oci.runnable(), and returns its output."""
    argv = ["exec", instance.id, "--", oci.BUSYBOX, "sh", "-c", f"PATH=/rig; {script}"]
    return instance.daemon.cli(*argv, **options).stdout


def pull(daemon, reference, **fields):
    """Returns the reply to POST /images/pull, whatever it is."""
    return daemon.api.post("/images/pull", {"reference": reference, **fields})


def pulled(daemon, reference, **fields):
    reply = pull(daemon, reference, **fields)
    assert reply.status == 200, reply.text
    return reply.json


def listing(daemon):
    return daemon.api.get("/images", expect=200).json["images"]


def store(daemon):
    """The names in each directory of the image store."""
    root = daemon.state / "images"
    return {name: sorted(os.listdir(root / name)) for name in ("layers", "records", "tmp")}


def records(daemon):
    return sorted((daemon.state / "images/records").glob("*/image.json"))


def wait_idle(daemon):
    """Waits until no fetcher is left, so that the store has been flushed."""
    wait_for(lambda: not daemon.pids("fetcher"), "the fetchers to exit")


def refused_pull(daemon, reference, **fields):
    """A pull that must fail and leave the store as it was. Returns the message."""
    before = store(daemon)
    reply = pull(daemon, reference, **fields)
    assert reply.status != 200, reply.text
    assert store(daemon) == before
    return reply.json["message"]


def refused_import(daemon, image):
    before = store(daemon)
    result = try_import(daemon, image)
    assert result.returncode == 1, result.stderr
    assert store(daemon) == before
    return result.stderr


def give_login(daemon, workspace, registry, username, password):
    value = json.dumps({"auths": {registry: {"username": username, "password": password}}})
    daemon.cli("secret", "set", "--workspace", workspace, "DOCKER_AUTH_CONFIG", input=value)
