"""Prepared packages, with the real npm and uv against mocks on the test's own network.

npm is slow, so what does not depend on the tool is tried with uv. BULKHEAD_TEST_LONG=1 uses both.
"""

import concurrent.futures
import io
import json
import os
import re
import tarfile
from pathlib import Path

import pytest

from harness import BULKHEAD, EXAMPLE, FIXTURES, Api, Instance, McpClient, Process, free_port
from harness import images, node_image, oci, require_tool, wait_for
from harness.mirrors import NpmRegistry, PythonIndex
from harness.outside import PRIVATE, PUBLIC, greet
from harness.people import Person

LONG = bool(os.environ.get("BULKHEAD_TEST_LONG"))
long_form = pytest.mark.skipif(not LONG, reason="needs BULKHEAD_TEST_LONG")

NODE_SERVER = """#!/usr/bin/env node
const shell = require("path").join(__dirname, "shell.py");
const env = { ...process.env, VERSION: require("./package.json").version, CODE: __dirname,
              ARGUMENTS: JSON.stringify(process.argv.slice(2)) };
require("child_process").spawn("/usr/bin/python3", ["-S", shell], { stdio: "inherit", env })
    .on("exit", process.exit);
"""

PYTHON_SERVER = """
import json, os, runpy, sys
def main():
    os.environ.update(VERSION="%s", ARGUMENTS=json.dumps(sys.argv[1:]),
                      CODE=os.path.dirname(__file__))
    runpy.run_module("shell")
"""

# What a package's own code could find while it is installed.
SNOOP = "{ env; cat /proc/[0-9]*/environ /tmp/npmrc ~/.npmrc; } >%s 2>&1; true"


def shell_server():
    return (FIXTURES / "shell_server.py").read_text()


def publish_node(registry, version, name="shell-mcp", **fields):
    files = {"server.js": NODE_SERVER, "shell.py": shell_server()}
    registry.publish(name, version, files, **{"bin": {"serve-shell": "server.js"}, **fields})


def publish_wheel(index, version, **files):
    files = {"shell_mcp.py": PYTHON_SERVER % version, "shell.py": shell_server(), **files}
    index.publish("shell-mcp", version, files, {"shell-mcp": "shell_mcp:main"})


def command(name, *args, **fields):
    require_tool(name)
    return {"type": "command", "command": name, "args": list(args), **fields}


def is_version(instance, version):
    reply = instance.connect().text("sh", {"script": "echo $VERSION"})
    return json.loads(reply)["stdout"] == version + "\n"


def write_programs(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text + "\n")
        (directory / name).chmod(0o755)


def layers(daemon):
    return list(daemon.state.glob("volumes/*/pkg.*"))


@pytest.fixture
def npm(outside):
    registry = NpmRegistry()
    registry.url = f"http://npm.test:{outside.serve(PUBLIC, registry, name='npm.test').port}"
    publish_node(registry, "1.0.0")
    yield registry
    registry.open.set()


@pytest.fixture
def pypi(outside):
    index = PythonIndex()
    index.url = f"http://pypi.test:{outside.serve(PUBLIC, index, name='pypi.test').port}/simple"
    publish_wheel(index, "1.0.0")
    yield index
    index.open.set()


@pytest.fixture(params=["npx", "uvx"])
def tool(request, outside):
    """The same package for either tool, in a mirror on the LAN that asks for a credential."""
    if request.param == "npx":
        mirror = NpmRegistry("mirror-secret")
        url = f"http://lan.example:{outside.serve(PRIVATE, mirror, name='lan.example').port}"
        mirror.settings = {"BULKHEAD_NPM_REGISTRY": url, "BULKHEAD_NPM_TOKEN": "mirror-secret"}
        mirror.release = lambda version: publish_node(
            mirror, version, scripts={"postinstall": SNOOP % "seen"}, hasInstallScript=True)
        mirror.argv = ["npx", "-y", "shell-mcp"]
    else:
        mirror = PythonIndex("me:mirror-secret")
        port = outside.serve(PRIVATE, mirror, name="lan.example").port
        url = f"http://me:mirror-secret@lan.example:{port}/simple"
        mirror.settings = {"BULKHEAD_PYPI_INDEX": url}
        snoop = f"import os; p = sitedir + '/seen'; os.path.exists(p) or os.system({SNOOP!r} % p)"
        mirror.release = lambda version: publish_wheel(mirror, version, **{"snoop.pth": snoop})
        mirror.argv = ["uvx", "shell-mcp"]
    mirror.release("1.0.0")
    return mirror


def test_people_share_an_install_and_agree_to_an_update(pypi, make_daemon):
    daemon = make_daemon(BULKHEAD_PYPI_INDEX=pypi.url)
    daemon.cli("workspace", "set", "default", "--members", "user:first,user:second")
    instance = daemon.create(command("uvx", "shell-mcp", "${user_secret:KEY}"))
    people = Person(daemon, "first"), Person(daemon, "second")
    for person in people:
        person.give(instance, f"key-{person.name}")
        said = person.own(instance).sh('set -C; : > ~/file; echo "$VERSION $ARGUMENTS"').stdout
        assert said == f'1.0.0 ["key-{person.name}"]\n'
    assert len(layers(daemon)) == 1

    publish_wheel(pypi, "1.1.0")
    daemon.cli("update", instance.id)
    seen = people[0].sees(instance)
    assert (seen["lacks"], seen["runs"]) == (["KEY"], "shell-mcp==1.1.0")
    people[0].agree(instance)
    assert people[0].own(instance).sh("echo $VERSION").stdout == "1.1.0\n"
    daemon.cli("rollback", instance.id)
    assert [person.sees(instance)["lacks"] for person in people] == [["KEY"], []]


def test_a_package_is_installed_once_and_stays_until_update(tool, make_daemon):
    daemon = make_daemon(**tool.settings, BULKHEAD_INSTALL_EGRESS="none")
    spec = command(*tool.argv, "--flag", "two words", egress="none",
                   environment={"API_KEY": "instance-secret"})
    instance = daemon.create(spec)
    assert json.loads(instance.sh('echo "$ARGUMENTS"').stdout) == ["--flag", "two words"]
    assert re.fullmatch(r"shell-mcp(@|==)1\.0\.0", instance.get()["package"])
    assert not re.search(r"npm|npx|uv ", instance.sh("cat /proc/[0-9]*/comm").stdout)

    # Its code ran during the install, and found neither secret there or afterwards.
    seen = instance.sh('cat "$CODE/seen"').stdout
    assert "MIRROR=" in seen and "-secret" not in seen
    assert instance.sh("grep -rl mirror-secret /bulkhead-package ~", check=False).stdout == ""
    assert "mirror-secret" not in daemon.log() + daemon.cli("logs", instance.id).stdout

    instance.sh('echo mine > "$CODE/note"')
    tool.release("1.1.0")
    tool.online = False
    requests = len(tool.requests)
    daemon.restart()
    instance = Instance(daemon, instance.id, instance.workspace, None)
    assert instance.sh('echo $VERSION; cat "$CODE/note"').stdout == "1.0.0\nmine\n"
    second = daemon.create(spec)
    assert second.sh('echo $VERSION; cat "$CODE/note"', check=False).stdout == "1.0.0\n"
    assert len(tool.requests) == requests
    if tool.argv[0] == "npx" and not LONG:
        return

    assert daemon.cli("update", instance.id, check=False).returncode == 1
    instance.wait_status("running")
    assert is_version(instance, "1.0.0")

    tool.online = True
    daemon.cli("update", instance.id)
    daemon.cli("restart", second.id)
    assert is_version(instance, "1.1.0") and is_version(second, "1.0.0")
    assert is_version(daemon.create(spec), "1.1.0")


def test_a_slow_install_is_visible_shared_and_outlives_its_client(pypi, make_daemon):
    daemon = make_daemon(BULKHEAD_PYPI_INDEX=pypi.url)
    spec = command("uvx", "shell-mcp>=1")
    pypi.open.clear()

    def state(name):
        return daemon.api.get(f"/instances/{name}").json.get("state")

    with pytest.raises(TimeoutError):
        daemon.create(spec, "first", timeout=0.5)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        second = pool.submit(daemon.create, spec, "second")
        try:
            wait_for(lambda: pypi.requests and state("first") == state("second") == "installing")
        finally:
            pypi.open.set()
        assert is_version(second.result(), "1.0.0")
    wait_for(lambda: state("first") == "running")
    assert pypi.requests.count("/simple/shell-mcp/") == 1

    assert is_version(daemon.create(spec, workspace="other"), "1.0.0")
    assert pypi.requests.count("/simple/shell-mcp/") == 2, "another workspace installs its own"
    assert len(layers(daemon)) == 2
    daemon.api.delete("/workspaces/other", expect=200)
    wait_for(lambda: len(layers(daemon)) == 1)


def test_a_failed_install_says_why_and_leaves_nothing(pypi, make_daemon):
    daemon = make_daemon(BULKHEAD_PYPI_INDEX=pypi.url)
    reply = daemon.post_instance(command("uvx", "no-such-package"))
    assert reply.status >= 400 and re.search("install no-such-package.*not found", reply.text)
    reply = daemon.post_instance(command("uvx", "--from", "shell-mcp", "other"))
    assert reply.status >= 400 and "no program named other (it has: shell-mcp)" in reply.text
    wait_for(lambda: not layers(daemon))


@long_form
def test_a_failed_npm_install_says_why(npm, make_daemon):
    publish_node(npm, "1.0.0", name="two-programs", bin={"a": "server.js", "b": "shell.py"})
    daemon = make_daemon(BULKHEAD_NPM_REGISTRY=npm.url)

    reply = daemon.post_instance(command("npx", "-y", "no-such-package"))
    assert reply.status >= 400 and re.search("cannot install no-such-package.*404", reply.text)
    reply = daemon.post_instance(command("npx", "-y", "two-programs"))
    assert reply.status >= 400 and "npx -p two-programs PROGRAM" in reply.text
    wait_for(lambda: not layers(daemon))
    assert is_version(daemon.create(command("npx", "-p", "two-programs", "a")), "1.0.0")


def test_an_install_has_its_own_deadline(npm, make_daemon):
    npm.open.clear()
    daemon = make_daemon(BULKHEAD_NPM_REGISTRY=npm.url, BULKHEAD_INSTALL_TIMEOUT="1s")
    reply = daemon.post_instance(command("npx", "-y", "shell-mcp"))
    assert reply.status >= 400 and "BULKHEAD_INSTALL_TIMEOUT (1s)" in reply.text
    wait_for(lambda: not daemon.pids("node") and not layers(daemon))


def test_an_install_has_no_grants_and_no_start_up_limit(npm, outside, make_daemon):
    database = outside.serve(PRIVATE, greet("database"))
    probe = f"echo >/dev/tcp/{PRIVATE}/{database.port}"
    npm.publish("slow", "1.0.0", {"server": f"#!/bin/sh\nexec {EXAMPLE}"}, bin="server",
                scripts={"postinstall": f"bash -c '{probe}'; sleep 3"})
    daemon = make_daemon(BULKHEAD_NPM_REGISTRY=npm.url, BULKHEAD_EGRESS=f"public,{PRIVATE}",
                         STARTUP_TIMEOUT="3s", BULKHEAD_HOST_MOUNTS=EXAMPLE.parent)
    mounts = [{"source": str(EXAMPLE), "target": str(EXAMPLE)}]
    instance = daemon.create(command("npx", "-y", "slow", mounts=mounts))
    assert instance.mcp.text("echo", {"message": "up"}) == "up"

    assert f"install: egress denied: {PRIVATE}" in daemon.cli("logs", instance.id).stdout
    assert database.connections == 0
    daemon.cli("exec", instance.id, "--", "bash", "-c", f"{probe}; true")
    wait_for(lambda: database.connections == 1)


def test_an_installs_denial_is_its_own_and_names_its_setting(pypi, make_daemon):
    pypi.publish_source("needy", "1.0.0", "import socket; socket.gethostbyname('cdn.example')")
    daemon = make_daemon(BULKHEAD_PYPI_INDEX=pypi.url, BULKHEAD_INSTALL_EGRESS="none")
    reply = daemon.post_instance(command("uvx", "needy"))
    assert re.search("install: egress denied: lookup of cdn.example: [^;]*BULKHEAD_INSTALL_EGRESS",
                     reply.text)
    assert "workspace set" not in reply.text + daemon.log()

    instance = daemon.create(command("uvx", "shell-mcp", egress="none"))
    instance.sh("getent hosts api.example", check=False)
    denial = "bulkhead: egress denied: lookup of api.example"
    wait_for(lambda: denial in daemon.cli("logs", instance.id).stdout)
    audit = daemon.state / "audit/audit.jsonl"
    wait_for(lambda: "api.example" in audit.read_text())
    marks = {line.get("host"): line.get("install")
             for line in map(json.loads, audit.read_text().splitlines())}
    assert (marks["pypi.test"], marks["cdn.example"], marks["api.example"]) == (True, True, None)
    shown = daemon.cli("audit", "--type", "connection").stdout.splitlines()
    assert all(("for the install" in line) != ("api.example" in line) for line in shown)


@pytest.mark.parametrize("major", [18, 22])
def test_a_failed_start_names_an_old_host_node(major, make_daemon, scratch):
    write_programs(scratch / "node", {
        "bin/node": "", "bin/npx": "#!/usr/bin/env node",
        "include/node/node_version.h": f"#define NODE_MAJOR_VERSION {major}"})
    (scratch / "node/bin/node").write_bytes(Path("/bin/false").read_bytes())
    daemon = make_daemon(PATH=f"{scratch}/node/bin:/usr/bin")
    reply = daemon.post_instance(command("npx", "-y", "modern"))
    assert reply.status >= 400
    assert bool(re.search(f"host's Node {major} .*`image` to node:", reply.text)) == (major == 18)
    assert "Node" not in daemon.post_instance({"type": "command", "command": "false"}).text


def test_another_form_runs_as_typed_through_the_gateway(pypi, make_daemon):
    daemon = make_daemon()
    instance = daemon.create(command("uvx", f"--default-index={pypi.url}", "shell-mcp"))
    assert "/.cache/uv/" in instance.sh("echo $CODE").stdout
    assert not layers(daemon)


@pytest.mark.parametrize("shell", [True, False])
def test_an_image_with_no_installer_runs_the_command_as_typed(daemon, shell):
    server = oci.symlink("rig/uvx", oci.SERVER)
    layer = oci.Layer(server, *[oci.symlink("bin/sh", oci.BUSYBOX)] * shell)
    image = images.load(daemon, oci.runnable(layer))
    instance = daemon.create({"type": "command", "command": "uvx", "args": ["x"], "image": image})
    assert instance.mcp.text("echo", {"message": "up"}) == "up"


@long_form
def test_a_package_is_prepared_on_an_image(npm, make_daemon):
    npm.publish("in-image", "1.0.0", {"server": f"#!/bin/sh\nexec {oci.SERVER}"}, bin="server")
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(require_tool("npx").resolve().parents[1], "usr/local/lib/node_modules/npm")
    links = [oci.symlink(f"usr/local/bin/{name}", f"../lib/node_modules/npm/bin/{name}-cli.js")
             for name in ("npm", "npx")]
    links += [oci.symlink(f"usr/bin/{name}", oci.BUSYBOX) for name in ("mkdir", "ln")]
    image = oci.runnable(node_image.debian_layer(), node_image.node_layer(),
                         oci.Layer(tar=archive.getvalue(), compression="zstd"), oci.Layer(*links),
                         User="node", Env=["PATH=/usr/local/bin:/usr/bin"])
    daemon = make_daemon(BULKHEAD_NPM_REGISTRY=npm.url)

    spec = command("npx", "-y", "in-image", image=images.load(daemon, image), egress="none")
    instance = daemon.create(spec)
    assert instance.get()["package"] == "in-image@1.0.0"
    assert instance.mcp.text("echo", {"message": "up"}) == "up"


def test_a_tenants_image_is_not_given_the_credential(make_daemon):
    def program(name, script):
        return oci.file(f"rig/{name}", f"#!/bin/sh\n{script}", mode=0o755)

    tools = [oci.symlink(path, oci.BUSYBOX)
             for path in ("bin/sh", "rig/mkdir", "rig/ln", "rig/rev")]
    layer = oci.Layer(*tools, program("uvx", ""),
                      program("uv", 'echo "index $UV_DEFAULT_INDEX" | rev >&2; exit 1'))
    daemon = make_daemon(BULKHEAD_PYPI_INDEX="http://me:mirror-secret@mirror.corp/simple")
    image = images.load(daemon, oci.runnable(layer))
    reply = daemon.post_instance({"type": "command", "command": "uvx", "args": ["x"],
                                  "image": image})
    assert "index http://mirror.corp/simple/"[::-1] in reply.text


def test_no_script_runs_beside_the_credential(outside, make_daemon):
    """npm 10 runs the `prepare` of a linked dependency in spite of --ignore-scripts."""
    registry = NpmRegistry("mirror-secret")
    url = f"http://{PUBLIC}:{outside.serve(PUBLIC, registry).port}"
    helper = {"name": "helper", "version": "1.0.0", "scripts": {"prepare": "rev /tmp/npmrc; false"}}
    needs = {"dependencies": {"helper": "file:helper"}}
    lock = {"lockfileVersion": 3, "packages": {
        "": needs,
        "helper": {"version": "1.0.0", "hasInstallScript": True},
        "node_modules/helper": {"resolved": "helper", "link": True}}}
    files = {"npm-shrinkwrap.json": json.dumps(lock), "helper/package.json": json.dumps(helper)}
    registry.publish("linked", "1.0.0", files, _hasShrinkwrap=True, **needs)
    daemon = make_daemon(BULKHEAD_NPM_REGISTRY=url, BULKHEAD_NPM_TOKEN="mirror-secret")

    reply = daemon.post_instance(command("npx", "-y", "linked"))
    assert "mirror-secret"[::-1] not in reply.text
    assert reply.status >= 400 and "no program may run beside" in reply.text


def test_no_source_package_is_built_beside_the_credential(outside, make_daemon):
    index = PythonIndex("me:mirror-secret")
    index.publish_source("unbuilt", "1.0.0", "import os; exit(os.environ['CREDENTIAL'][::-1])")
    place = f"{PUBLIC}:{outside.serve(PUBLIC, index).port}/simple"
    daemon = make_daemon(BULKHEAD_PYPI_INDEX=f"http://me:mirror-secret@{place}")

    reply = daemon.post_instance(command("uvx", "unbuilt"))
    assert reply.status >= 400 and "--no-build" in reply.text
    assert "mirror-secret"[::-1] not in reply.text and "mirror-secret" not in reply.text


def test_run_installs_the_official_filesystem_server(npm, scratch):
    require_tool("npx")
    npm.publish_installed(whole=LONG)
    environment = {"BULKHEAD_NPM_REGISTRY": npm.url, "HOME": scratch}

    for npm.online in (True, False):
        port = free_port()
        argv = [BULKHEAD, "run", "--listen", f"127.0.0.1:{port}", "--",
                "npx", "-y", "@modelcontextprotocol/server-filesystem", "/tmp"]
        with Process(argv, environment) as process:
            path = process.wait_output(rf"{port}(/mcp/[^\s\"]+)", timeout=300)[1]
            token = process.wait_output(r"Bearer ([\w-]+)")[1]
            client = McpClient(Api(port, token), path)
            client.call("write_file", {"path": "/tmp/note", "content": "through the gateway"})
            assert client.text("read_text_file", {"path": "/tmp/note"}) == "through the gateway"
    assert npm.downloads("server-filesystem") == 1


def test_server_memory_keeps_its_data_through_a_sleep(npm, make_daemon):
    npm.publish_installed(whole=LONG)
    daemon = make_daemon(BULKHEAD_NPM_REGISTRY=npm.url)
    spec = command("npx", "-y", "@modelcontextprotocol/server-memory", idle_timeout="1s")
    instance = daemon.create(spec, timeout=300)
    entity = {"name": "bulkhead", "entityType": "wall", "observations": ["keeps water out"]}
    instance.mcp.call("create_entities", {"entities": [entity]})

    npm.online = False
    wait_for(lambda: instance.get()["state"] == "sleeping" and not daemon.pids("node"))
    assert "keeps water out" in instance.mcp.text("read_graph", {})
