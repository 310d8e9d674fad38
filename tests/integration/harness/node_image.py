"""An image of Debian, Node and an official server, made from what this host has installed."""

import io
import json
import re
import subprocess
import tarfile
from pathlib import Path

from . import host, oci

PACKAGES = ["base-files", "dash", "coreutils"]
PASSWD = "root:x:0:0:root:/root:/bin/sh\nnode:x:1000:1000::/home/node:/bin/sh\n"
SCRIPT = "/app/node_modules/@modelcontextprotocol/server-everything/dist/index.js"


def libraries(program):
    listed = subprocess.check_output(["ldd", program], text=True)
    return [Path(path) for path in re.findall(r"(/\S+) \(0x", listed)]


def copy(path, name):
    return oci.file(name.lstrip("/"), Path(path).read_bytes(), 0o755)


def debian_layer():
    """With a merged /usr, whose links the later entries are written through."""
    listed = subprocess.check_output(["dpkg", "-L", *PACKAGES], text=True).split("\n")
    wanted = re.compile(r"/(usr/)?bin/(dash|cat|env|id)$|/etc/debian_version$|/usr/lib/os-release$")
    files = {Path(name) for name in listed if wanted.match(name)}
    files |= {path for name in files if "bin" in name.parts for path in libraries(name)}
    return oci.Layer(
        *(oci.directory(f"usr/{name}") for name in ("bin", "lib", "lib64")),
        *(oci.symlink(name, f"usr/{name}") for name in ("bin", "lib", "lib64")),
        *(copy(path, str(path)) for path in sorted(files)),
        oci.symlink("usr/bin/sh", "dash"),
        oci.file("etc/passwd", PASSWD),
        oci.directory("home/node", 0o700, uid=1000, gid=1000),
    )


def node_layer():
    node = host.require_tool("node").resolve()
    return oci.Layer(
        copy(node, "usr/local/bin/node"),
        *(copy(path, f"usr/lib/{path.name}") for path in libraries(node)),
        compression="zstd",
    )


def add_with_dependencies(folder, found):
    if folder in found:
        return
    found.add(folder)
    for name in json.loads((folder / "package.json").read_text()).get("dependencies", {}):
        places = (above / "node_modules" / name for above in (folder, *folder.parents))
        add_with_dependencies(next(place for place in places if place.is_dir()), found)


def server_layer(server="server-everything"):
    def needed(info):
        return None if re.search(r"\.(map|md|[cm]?ts)$", info.name) else info

    folders, out = set(), io.BytesIO()
    add_with_dependencies(host.NODE_MODULES / "@modelcontextprotocol" / server, folders)
    with tarfile.open(fileobj=out, mode="w") as archive:
        for folder in sorted(folders):
            name = "app/node_modules" / folder.relative_to(host.NODE_MODULES)
            archive.add(folder, name, filter=lambda info: info if "/docs/" in info.name
                        else needed(info))
    return oci.Layer(tar=out.getvalue())


def build(server="server-everything"):
    script = SCRIPT.replace("server-everything", server)
    return oci.Image(
        debian_layer(), node_layer(), server_layer(server),
        Entrypoint=["node", script], Cmd=["stdio"], User="node", WorkingDir="/app",
    )
