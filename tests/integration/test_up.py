"""`bulkhead up`. How each format becomes a spec is in unit/test_up.c; here they are run."""

import json

import pytest
from harness import EXAMPLE, NODE_MODULES, images, oci, wire

HELLO = {"command": str(EXAMPLE)}
FILESYSTEM = NODE_MODULES / "@modelcontextprotocol/server-filesystem/dist/index.js"


class Project:
    """A file and a workspace of its own, on a daemon that tests share."""

    def __init__(self, daemon, directory):
        self.daemon = daemon
        self.directory = directory
        self.file = directory / "mcp.json"
        self.workspace = directory.name

    def cli(self, *args, **options):
        words = 2 if args[0] == "secret" else 1
        return self.daemon.cli(*args[:words], "-w", self.workspace, *args[words:], **options)

    def attempt(self, servers, *args, **options):
        if servers is not None:
            self.file.write_text(json.dumps({"mcpServers": servers}, indent=1))
        return self.cli("up", "--json", *args, self.file, check=False, **options)

    def up(self, servers, *args, **options):
        result = self.attempt(servers, *args, **options)
        assert result.returncode == 0, result.stderr
        return {row["name"]: row["result"] for row in json.loads(result.stdout)}

    def refusal(self, servers, *args):
        before = self.instances()
        result = self.attempt(servers, *args)
        assert (result.returncode, result.stdout, self.instances()) == (1, "", before)
        return result.stderr

    def instances(self):
        rows = json.loads(self.cli("ps", "--json").stdout)
        return {row["name"]: row["updated_at"] for row in rows}

    def grant(self, *args):
        self.daemon.cli("workspace", "set", self.workspace, *args)

    def answers(self, name):
        return self.cli("call", name, "add", '{"a": 2, "b": 3}').stdout == "5\n"

    def shell(self, name, script):
        return self.cli("exec", name, "--", oci.BUSYBOX, "sh", "-c", f"PATH=/rig; {script}").stdout


@pytest.fixture
def project(module_daemon, scratch):
    return Project(module_daemon, scratch)


@pytest.fixture(scope="module")
def image(module_daemon):
    """Its server lies in /app, and its entrypoint needs --entrypoint to get past."""
    app = oci.Layer(oci.directory("app"), oci.file("app/server", EXAMPLE.read_bytes(), 0o755))
    return images.load(module_daemon, oci.runnable(app, Entrypoint=["/app/server"], Cmd=[]))


def docker(*args, **fields):
    return {"command": "docker", "args": ["run", "-i", "--rm", *args], **fields}


def test_it_is_idempotent_and_changes_only_what_differs(project):
    servers = {"One Server": HELLO, "two": HELLO, "far": {"url": "https://mcp.example.com/mcp"}}
    expected = {"One Server": "created", "two": "created", "far": "skipped"}
    assert project.up(servers, "--dry-run") == expected
    assert project.instances() == {}
    assert project.up(servers) == expected
    assert project.answers("One Server")

    before = project.instances()
    servers["two"] = {**HELLO, "env": {"NEW": "value"}}
    assert project.up(servers) == {"One Server": "unchanged", "two": "updated", "far": "skipped"}
    assert project.instances()["One Server"] == before["One Server"]
    assert project.cli("exec", "two", "printenv", "NEW").stdout == "value\n"


def test_files_as_people_save_them_give_the_same_instances(project):
    project.up({"a": {**HELLO, "args": ["1.10"], "env": {"PORT": "8080", "CITY": "Tromsø"}}})
    text = f"""// mine
        {{"servers": {{"a": {{ /* the example */
            "env": {{"CITY": "Tromsø", "PORT": 8080,}}, "args": [1.10], "command": "{EXAMPLE}",
        }}}}}}"""
    for encoding in ("utf-8-sig", "utf-16"):
        project.file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert project.up(None) == {"a": "unchanged"}

    project.file.write_bytes(text.encode("cp1252"))
    assert f"{project.file}: line 3: " in project.refusal(None)


def test_one_invalid_entry_changes_nothing_and_all_are_reported(project):
    project.up({"old": HELLO})
    message = project.refusal({
        "good": HELLO,
        "greedy": {**HELLO, "resources": {"memory_limit": "lots"}},
        "bold": docker("--privileged", "example/image"),
        "Good": HELLO,
    }, "--prune")
    for words in ("line 6: greedy: ", "memory_limit", "--privileged", "same URL", "3 of 4 entries"):
        assert words in message


def test_a_quota_binds_the_file_as_a_whole(project):
    project.grant("--instances", "2")
    assert "--instances" in project.refusal({"a": HELLO, "b": HELLO, "c": HELLO})
    project.up({"a": HELLO, "b": HELLO})


def test_the_hosts_limit_binds_the_file_as_a_whole(make_daemon, scratch):
    project = Project(make_daemon(MAX_CONTAINERS=2), scratch)
    said = project.refusal({"a": HELLO, "b": HELLO, "c": HELLO})
    assert "MAX_CONTAINERS" in said and "idle_timeout" in said
    project.up({"a": HELLO, "b": HELLO})


def test_only_a_new_instance_is_said_to_start(project):
    assert "Starting a" in project.attempt({"a": HELLO}).stderr
    assert "Updating a" in project.attempt({"a": {**HELLO, "egress": "none"}}).stderr


def test_prune_deletes_only_what_this_file_made_here(project):
    project.daemon.create(name="by-hand", workspace=project.workspace)
    project.up({"keep": HELLO, "drop": HELLO})
    project.daemon.cli("up", "-w", "elsewhere", project.file)
    project.file = project.directory / "other.json"
    project.up({"other": HELLO})
    project.file = project.directory / "mcp.json"

    expected = {"keep": "unchanged", "drop": "deleted"}
    assert project.up({"keep": HELLO}) == {"keep": "unchanged"}
    assert project.up(None, "--prune", "--dry-run") == expected
    assert project.up(None, "--prune") == expected
    assert set(project.instances()) == {"by-hand", "keep", "other"}
    assert len(project.daemon.cli("ps", "-q", "-w", "elsewhere").stdout.split()) == 2
    assert "was not made by 'up'" in project.refusal({"by-hand": HELLO})


def test_a_server_that_fails_holds_up_no_other(project):
    broken = {"command": "sh", "args": ["-c", "echo bad key >&2; exit 1"]}
    result = project.attempt({"broken": broken, "fine": HELLO})
    assert (result.returncode, "bad key" in result.stderr) == (1, True)
    assert [row["result"] for row in json.loads(result.stdout)] == ["failed", "created"]
    assert project.answers("fine")


def test_our_own_specs_from_stdin(project):
    spec = {"type": "command", **HELLO, "resources": {"pids_limit": 64, "cpu_limit": 0.5}}
    instance = {"instance_id": "own-id", "name": "own", "json_spec": spec}
    file = {"version": 1, "instances": [instance]}
    assert "/mcp/own-id" in project.cli("up", "-", input=json.dumps(file)).stdout
    assert project.answers("own")


def test_a_named_volume_over_the_images_own_code(project, image):
    project.up({"memory": docker("-v", "claude-memory:/app", image)})
    project.shell("memory", "echo kept >/app/data")
    project.cli("rm", "memory")
    project.up(None)
    assert project.answers("memory")
    assert project.shell("memory", "cat /app/data") == "kept\n"


def test_a_bare_env_flag(project, image):
    servers = {"hub": docker("-e", "FROM_ENTRY", "-e", "TOKEN", image, env={"FROM_ENTRY": "a"})}
    assert f"bulkhead secret set --workspace {project.workspace} TOKEN" in project.refusal(servers)
    project.up(servers, env={"TOKEN": "exported"})
    assert project.shell("hub", "echo $FROM_ENTRY $TOKEN") == "a exported\n"
    assert project.answers("hub")


def test_a_vs_code_input_comes_from_a_secret(project):
    project.file.write_text(json.dumps({
        "inputs": [{"type": "promptString", "id": "api-key", "password": True}],
        "servers": {"search": {**HELLO, "env": {"KEY": "Bearer ${input:api-key}"}}},
    }))
    assert f"bulkhead secret set --workspace {project.workspace} api-key" in project.refusal(None)
    project.cli("secret", "set", "api-key", input="marker-secret\n")
    project.up(None)
    assert project.cli("exec", "search", "printenv", "KEY").stdout == "Bearer marker-secret\n"
    assert project.answers("search")


def test_a_single_mounted_file(project, image):
    project.directory.chmod(0o755)
    (project.directory / "key.json").write_text("content\n")
    servers = {"drive": docker("-v", "./key.json:/etc/drive/key.json:ro", image)}
    assert "--mounts" in project.refusal(servers)
    project.grant("--mounts", project.directory)
    project.up(servers)
    assert project.shell("drive", "cat /etc/drive/key.json") == "content\n"
    assert project.answers("drive")


def test_init_pull_and_entrypoint(project, image):
    flags = ["--init", "--pull=always", "--entrypoint", oci.BUSYBOX]
    command = ["sh", "-c", "echo replaced >/tmp/mark; exec /app/server"]
    result = project.attempt({"browser": docker(*flags, image, *command)})
    assert (result.returncode, "bulkhead update" in result.stderr) == (0, True)
    assert project.answers("browser")
    assert project.shell("browser", "cat /tmp/mark") == "replaced\n"


def test_a_host_path_as_an_argument(project):
    project.directory.chmod(0o755)
    (project.directory / "note").write_text("from the host")
    servers = {"files": {"command": "node", "args": [str(FILESYSTEM), str(project.directory)]}}
    offer = ["--mount", NODE_MODULES]
    assert f"add --mount {project.directory}" in project.refusal(servers, *offer)

    offer += ["--mount", project.directory]
    assert "workspace set" in project.refusal(servers, *offer)
    project.grant("--mounts", NODE_MODULES, "--mounts", project.directory)
    project.up(servers, *offer)
    arguments = json.dumps({"path": f"{project.directory}/note"})
    assert project.cli("call", "files", "read_text_file", arguments).stdout == "from the host\n"


def test_a_server_json(project, image):
    name, version = image.split(":")
    project.file.write_text(json.dumps({"name": "io.example/weather", "packages": [{
        "registryType": "oci", "identifier": name, "version": version,
        "transport": {"type": "stdio"},
        "environmentVariables": [{"name": "CITY", "isRequired": True}],
    }]}))
    assert "--input CITY=VALUE" in project.refusal(None)
    assert project.up(None, "--input", "CITY=Oslo") == {"weather": "created"}
    assert project.shell("weather", "echo $CITY") == "Oslo\n"
    assert project.answers("weather")


def test_what_a_file_switches_off_or_says_in_vain(project):
    project.file.write_text(json.dumps({
        "theme": "dark", "mcp": {"excluded": ["off"]},
        "mcpServers": {"off": HELLO, "on": {**HELLO, "env": {"KEY": "$NOTES_KEY"}}},
    }))
    result = project.attempt(None)
    for words in ('acts on "theme"', "off is skipped", "$NOTES_KEY is not replaced"):
        assert words in result.stderr
    assert set(project.instances()) == {"on"}
    assert project.cli("exec", "on", "printenv", "KEY").stdout == "$NOTES_KEY\n"


def test_an_entry_can_ask_for_each_persons_key_or_account(project):
    def spec(name):
        return json.loads(project.cli("inspect", name).stdout)["json_spec"]

    asks = {"per_user": True, "user_secrets": {"KEY": {"hosts": ["api.example"]}}}
    project.up({"keyed": {**HELLO, "env": {"KEY": "${user_secret:KEY}"}, **asks}})
    assert {key: spec("keyed").get(key) for key in asks} == asks

    for oauth, ours in (True, True), ({"scope": "read"}, True), ({"clientId": "theirs"}, False):
        entry = {"url": "https://mcp.example/mcp", "oauth": oauth}
        result = project.attempt({"hosted": entry}, "--remote", "--diff")
        assert ("oauth" in result.stdout, '"oauth" is ignored' in result.stderr) == (ours, not ours)


def test_zed_and_opencode_give_the_same_instance(project):
    zed = {"context_servers": {"a": {"command": f"env {EXAMPLE}", "args": ["x"],
                                     "env": {"K": "v"}}}}
    opencode = {"mcp": {"a": {"type": "local", "command": ["env", str(EXAMPLE), "x"],
                              "environment": {"K": "{env:VALUE}"}}}}
    project.grant("--mounts", EXAMPLE.parent)
    for file, expected in ((zed, "created"), (opencode, "unchanged")):
        project.file.write_text(json.dumps(file))
        assert project.up(None, "--mount", EXAMPLE.parent, env={"VALUE": "v"}) == {"a": expected}
    assert project.answers("a")

    project.file.write_text('[mcp_servers.a]\ncommand = "npx"\n')
    assert "this is TOML" in project.refusal(None)


def test_a_dry_run_finds_a_program_that_is_not_there(project):
    project.directory.chmod(0o755)
    program = project.directory / "server"
    servers = {"a": {"command": str(program)}}
    offer = ["--dry-run", "--mount", project.directory]
    project.grant("--mounts", project.directory)
    assert 'no program "absent"' in project.refusal({"a": {"command": "absent"}}, "--dry-run")
    assert f"host has no program {program}" in project.refusal(servers, *offer)
    gone = {"a": {**HELLO, "mounts": [{"source": f"{project.directory}/gone"}]}}
    assert "which this host does not have" in project.refusal(gone, "--dry-run")

    program.write_bytes(EXAMPLE.read_bytes())
    program.chmod(0o755)
    assert f"sandbox has no program {program}" in project.refusal(servers, "--dry-run")
    assert project.up(servers, *offer) == {"a": "created"}


def transport_of(project, name):
    return json.loads(project.cli("inspect", name).stdout)["transport"]


def test_a_dashboard_on_the_published_port_is_not_proxied(project, image):
    # The dashboard has answered before the server reads its stdin.
    script = ("PATH=/rig; echo hello >/tmp/index.html; busybox httpd -p 3000 -h /tmp; "
              "busybox wget -q -O /dev/null http://127.0.0.1:3000/; exec /app/server")
    flags = ["-p", "3000:3000", "--entrypoint", oci.BUSYBOX]
    project.up({"board": docker(*flags, image, "sh", "-c", script)})
    assert project.answers("board")
    assert transport_of(project, "board") == "stdio"


@pytest.fixture(scope="module")
def python_image(module_daemon):
    """With the host's /usr mounted, it runs a server of either transport."""
    layer = oci.Layer(oci.file("server.py", wire.SERVER.read_bytes()),
                      *(oci.symlink(name, f"usr/{name}") for name in ("lib", "lib64")))
    return images.load(module_daemon, oci.runnable(layer, Cmd=[]), "example/python")


def test_a_port_that_speaks_mcp_is_proxied_though_stdin_does_too(project, python_image):
    project.grant("--mounts", "/usr")
    script = ("PATH=/rig:/usr/bin; python3 /server.py 3000 & "
              "until busybox nc -z 127.0.0.1 3000; do :; done; exec python3 /server.py stdio")
    project.up({"both": docker("-p", "3000", "-v", "/usr:/usr:ro", python_image,
                               oci.BUSYBOX, "sh", "-c", script)})
    assert transport_of(project, "both") == "http"


@pytest.mark.parametrize("mode", ["streamableHttp", "sse"])
def test_the_official_sdk_is_recognised_on_its_port(project, python_image, mode):
    project.grant("--mounts", "/usr", "--mounts", NODE_MODULES)
    server = NODE_MODULES / "@modelcontextprotocol/server-everything/dist/index.js"
    mounts = ["-v", "/usr:/usr:ro", "-v", f"{NODE_MODULES}:{NODE_MODULES}:ro"]
    project.up({"sdk": docker("-p", "3001", *mounts, python_image, "/usr/bin/node", str(server),
                              mode)})
    assert "echo" in project.cli("tools", "sdk").stdout
    assert "shows no MCP" not in project.cli("logs", "sdk").stdout


def test_a_port_with_mcp_elsewhere_is_proxied_if_stdin_is_silent(make_daemon):
    daemon = make_daemon(STARTUP_TIMEOUT="8s")
    image = images.load(daemon, oci.runnable())
    cmd = [oci.BUSYBOX, *"httpd -fp 3000 -h /rig".split()]
    instance = daemon.create(images.image_spec(image, port=3000, cmd=cmd))
    assert instance.get()["transport"] == "http"
    assert "shows no MCP" in daemon.cli("logs", instance.id).stdout


@pytest.mark.parametrize("kind, path, suffix", [
    ("streamable-http", "/api/v1", ""), ("sse", "/events", "/sse"),
])
def test_a_server_json_is_served_at_the_printed_url(project, python_image, kind, path, suffix):
    project.grant("--mounts", "/usr")
    words = ["/usr/bin/python3", "/server.py", None, "127.0.0.1", "/api/v1"]
    project.file.write_text(json.dumps({"name": "io.example/web", "packages": [{
        "registryType": "oci", "identifier": python_image,
        "transport": {"type": kind, "url": "http://localhost:{port}" + path},
        "runtimeArguments": [{"type": "named", "name": "-v", "value": "/usr:/usr:ro"}],
        "packageArguments": [{"type": "positional", "value": word} if word else
                             {"type": "positional", "valueHint": "port"} for word in words],
    }]}))
    assert "--input port=" in project.refusal(None)
    url = json.loads(project.attempt(None, "--input", "port=3000").stdout)[0]["url"]
    entry = json.loads(project.cli("config", "--no-token", "web").stdout)["mcpServers"]["web"]
    assert url.endswith(".web" + suffix)

    for printed in (url, entry["url"]):
        route = printed[printed.index("/mcp/"):]
        if kind == "sse":
            with project.daemon.api.open("GET", route) as stream:
                assert stream.status == 200
        else:
            ping = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
            project.daemon.api.post(route, ping, expect=200)
    assert "control" in project.cli("tools", "web").stdout
