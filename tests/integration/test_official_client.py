"""The main job: the official client, the real server-filesystem, and each way to run it."""

import json
import os
import shutil

import pytest
from harness import BULKHEAD, FIXTURES, NODE_MODULES, TOOLS, Process
from harness import give, node_server_spec, run, user

SERVER = NODE_MODULES / "@modelcontextprotocol/server-filesystem/dist/index.js"


@pytest.fixture
def notes(scratch):
    (scratch / "notes").mkdir()
    (scratch / "notes").chmod(0o777)
    return give(scratch / "notes")


def write_and_read(notes, *how, env=None):
    script = FIXTURES / "filesystem_client.mjs"
    answers = json.loads(run([TOOLS / "node", script, "/notes", *how], env=env).stdout)

    assert list(answers) == (["one"] if how[0] == "stdio" else ["one", "two"])
    for name, texts in answers.items():
        assert texts == [f"{name}-{n}" for n in range(5)]
        assert [(notes / text).read_text() for text in texts] == texts
    return (notes / "one-0").stat().st_uid


def run_arguments(notes):
    return ["--mount", NODE_MODULES, "--mount", f"{notes}:/notes:rw", "--"]


def test_run(notes):
    process = Process([BULKHEAD, "run", *run_arguments(notes), "node", SERVER, "/notes"])
    process.wait_output("Serving")
    url, token = process.wait_output(r"URL: +(\S+)\nToken: (\S+)").groups()

    assert write_and_read(notes, "http", url, token) == user().pw_uid
    assert process.stop() == 0


def test_serve(make_daemon, notes):
    daemon = make_daemon(BULKHEAD_HOST_MOUNTS=f"{NODE_MODULES},{notes}")
    mount = {"source": str(notes), "target": "/notes", "writable": True}
    daemon.create(node_server_spec("server-filesystem", "/notes", mounts=[mount]), id="files")
    entry = json.loads(daemon.cli("config", "files").stdout)["mcpServers"]["files"]
    token = entry["headers"]["Authorization"].removeprefix("Bearer ")

    assert write_and_read(notes, "http", entry["url"], token) not in (0, user().pw_uid)


def test_run_stdio_with_node_under_a_home_directory_as_nvm_has_it(scratch, notes):
    home = scratch / "home"
    version = home / ".nvm/versions/node/v22"
    (version / "bin").mkdir(parents=True)
    (version / "lib").mkdir()
    node = (TOOLS / "node").resolve()
    shutil.copy(node, version / "bin/node")
    for library in (node.parent.parent / "lib").glob("*.so*"):
        shutil.copy(library, version / "lib", follow_symlinks=False)
    (home / "private").write_text("not for servers")
    for directory, _, _ in os.walk(home):
        give(directory)
    env = {"HOME": home, "PATH": f"{version}/bin:/usr/bin:/bin"}

    command = [BULKHEAD, "run", "--stdio", *run_arguments(notes), "node"]
    assert write_and_read(notes, "stdio", *command, SERVER, "/notes", env=env) == user().pw_uid

    look = f"console.log(process.execPath, fs.existsSync('{home}/private')); process.stdin.resume()"
    assert run([*command, "-e", look], env=env).stdout == f"{version}/bin/node false\n"
