"""Rootless Podman, as the test user, and OCI archives that both it and Bulkhead can import."""

import contextlib
import gzip
import hashlib
import io
import json
import platform
import subprocess
import tarfile
import tempfile
from pathlib import Path

from common import scratch
from harness import host, run
from harness.cgroups import Cgroup, can_enforce
from harness.process import as_user, environment

MEDIA = "application/vnd.oci.image"


def tar_of(files):
    """Takes {name: bytes}."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
    return data.getvalue()


def write_archive(reference, files, entrypoint):
    """An image of one gzip layer. Returns the path of its OCI archive."""
    blobs = {}

    def blob(kind, content):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(content).hexdigest()
        blobs[f"blobs/sha256/{digest}"] = content
        return {"mediaType": f"{MEDIA}.{kind}", "digest": f"sha256:{digest}", "size": len(content)}

    layer = tar_of(files)
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {"Entrypoint": entrypoint},
        "rootfs": {"type": "layers", "diff_ids": ["sha256:" + hashlib.sha256(layer).hexdigest()]},
    }
    manifest = blob("manifest.v1+json", {
        "schemaVersion": 2,
        "mediaType": f"{MEDIA}.manifest.v1+json",
        "config": blob("config.v1+json", config),
        "layers": [blob("layer.v1.tar+gzip", gzip.compress(layer, 6))],
    })
    manifest["annotations"] = {"org.opencontainers.image.ref.name": reference}
    path = scratch() / "image.tar"
    path.write_bytes(tar_of({
        "oci-layout": b'{"imageLayoutVersion": "1.0.0"}',
        "index.json": json.dumps({"schemaVersion": 2, "manifests": [manifest]}).encode(),
        **blobs,
    }))
    return path


@contextlib.contextmanager
def usable_tun():
    """slirp4netns needs /dev/net/tun, which some hosts keep from users. This copy is seen only in
    our own mount namespace."""
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(["mount", "-t", "tmpfs", "tun", directory], check=True)
        subprocess.run(["mknod", "-m", "666", f"{directory}/tun", "c", "10", "200"], check=True)
        host.bind(f"{directory}/tun", "/dev/net/tun")
        subprocess.run(["umount", directory], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", "/dev/net/tun"], check=True)


def runtime_name():
    """crun is the faster, but refuses a host that mixes the two versions of cgroups."""
    return "crun" if can_enforce() else "runc"


class Podman:
    """A Podman with storage of its own. It sets no limits, which only saves it time."""

    def __enter__(self):
        self.home = scratch()
        self.runtime = host.give(Path(tempfile.mkdtemp(dir="/dev/shm")))
        self.env = {
            "HOME": self.home,
            "XDG_RUNTIME_DIR": self.runtime,
            "PATH": "/usr/sbin:/usr/bin",
        }
        self.argv = ["podman", "--storage-driver=overlay", "--cgroup-manager=cgroupfs",
                     "--events-backend=none", f"--runtime={runtime_name()}"]
        self.cgroup = Cgroup()
        return self

    def __exit__(self, *_):
        self.cgroup.remove()
        subprocess.run(["rm", "-rf", "--one-file-system", self.home, self.runtime])

    def run(self, *args):
        return run([*self.argv, *args], env=self.env, cgroup=self.cgroup)

    def start(self, image):
        """Runs a container on the bridge network, with pipes for its stdin and stdout."""
        argv = [*self.argv, "run", "--rm", "-i", "--network=bridge", "--pull=never",
                "--log-driver=none", image]
        return subprocess.Popen(as_user(argv, cgroup=self.cgroup), env=environment(self.env),
                                cwd=host.TMP, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
