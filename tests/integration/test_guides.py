"""The manual's guides, followed from top to bottom, with mocks of the npm registry and the API."""

import json
import re

import pytest
from harness import Api, McpClient, require_tool, run, wait_for
from harness.apis import ApiMock, new_key
from harness.host import SOURCE
from harness.mirrors import NpmRegistry
from harness.outside import PUBLIC
from harness.provider import Provider

PACKAGE = "@modelcontextprotocol/server-github"

# It stands for that package. Its one tool gives its version and what the API answered.
SERVER = r"""#!/usr/bin/python3 -S
import json, os, subprocess, sys
print("listening on stdio", file=sys.stderr, flush=True)
for request in map(json.loads, sys.stdin):
    reply = {"error": {"code": -32601, "message": "method not found"}}
    if request["method"] == "initialize":
        reply = {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                            "serverInfo": {"name": "github", "version": "VERSION"}}}
    elif request["method"] == "tools/list":
        tool = {"name": "search_repositories", "inputSchema": {"type": "object"}}
        reply = {"result": {"tools": [tool]}}
    elif request["method"] == "tools/call":
        answer = subprocess.getoutput('curl -sS https://api.github.com/search '
                                      '-H "Authorization: Bearer $GITHUB_PERSONAL_ACCESS_TOKEN"')
        reply = {"result": {"content": [{"type": "text", "text": "VERSION " + answer}]}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""


def blocks(page, heading):
    text = (SOURCE / "docs" / page).read_text()
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text[text.index(heading):])


class Reader:
    """Does what the page's blocks say, in order: saves each JSON one, and runs each other line."""

    def __init__(self, daemon, directory, page="guides.md", heading="# "):
        self.env = {"BULKHEAD_SOCKET": daemon.socket}
        self.directory = directory
        self.blocks = blocks(page, heading)

    def follow(self, *commands):
        """Goes on until it has run these commands of `bulkhead`, and returns what each printed."""
        printed = []
        while len(printed) < len(commands):
            kind, text = self.blocks.pop(0)
            if kind == "json":
                (self.directory / "mcp.json").write_text(text)
                continue
            for line in text.splitlines():
                assert line.startswith(f"bulkhead {commands[len(printed)]}")
                printed.append(run(["sh", "-c", line], self.env, cwd=self.directory).stdout)
                print("$", line, "\n" + printed[-1])
        return printed


@pytest.fixture(scope="module")
def world(outside, authority):
    """A way to publish the package, the API, and the settings that lead a daemon to them."""
    def publish(version):
        npm.publish(PACKAGE, version, {"server": SERVER.replace("VERSION", version)}, bin="server")

    require_tool("npx")
    npm, api = NpmRegistry(), ApiMock(outside, authority, "api.github.com", port=443)
    mirror = f"http://npm.test:{outside.serve(PUBLIC, npm, name='npm.test').port}"
    publish("1.0.0")
    return publish, api, {"SSL_CERT_FILE": authority.path, "BULKHEAD_NPM_REGISTRY": mirror}


def test_a_team_is_added_with_their_own_keys_and_one_leaves(world, make_daemon, scratch):
    _, api, settings = world
    (scratch / "mcp.json").write_text(blocks("personal.md", "## Ask for a key")[0][1])
    with Provider() as provider:
        daemon = make_daemon(**settings, **provider.settings)
        reader = Reader(daemon, scratch, "people.md", "## Add a team")
        config = reader.follow("workspace set", "up", "config")[2]
        url = json.loads(config)["mcpServers"]["bulkhead"]["url"]
        dev = Api(daemon.port, provider.token("dev@example.com"))
        server = dev.put("/me/secrets/github/GITHUB_TOKEN", {"value": api.key}, expect=200).json
        assert server["secrets"][0]["hosts"] == ["api.github.com:443"]
        client = McpClient(dev, url.removeprefix(daemon.url))
        assert client.text("github__search_repositories", {}).endswith(" welcome")

        personal = Api(daemon.port, reader.follow("token create", "token ls")[0].strip())
        personal.get("/me", expect=200)
        assert "dev@example.com" in reader.follow("user ls", "user rm --dry-run", "user rm")[0]
        for caller in dev, personal:
            caller.get("/me", expect=401)
    assert reader.blocks == []


def test_the_guides_do_what_they_say(world, make_daemon, scratch):
    def search():
        return client.text("search_repositories", {})

    publish, api, settings = world
    daemon = make_daemon(**settings)
    reader = Reader(daemon, scratch)

    (scratch / "token.txt").write_text(api.key + "\n")
    reader.follow("secret set")
    _, listed, tools, found, config = reader.follow("up", "ps", "tools", "call", "config")
    assert "running" in listed and "search_repositories" in tools and found == "1.0.0 welcome\n"
    entry = json.loads(config)["mcpServers"]["github"]
    token = entry["headers"]["Authorization"].removeprefix("Bearer ")
    client = McpClient(Api(daemon.port, token), entry["url"].removeprefix(daemon.url))

    publish("1.1.0")
    assert "1.1.0" in reader.follow("update --check")[0] and search() == "1.0.0 welcome"
    reader.follow("update")
    assert search() == "1.1.0 welcome"
    history, _ = reader.follow("history", "rollback")
    assert "1.0.0" in history and search() == "1.0.0 welcome"

    api.key = new_key()
    (scratch / "new-token.txt").write_text(api.key + "\n")
    assert search() == "1.0.0 who are you"
    assert "ON AN OLD VALUE" in reader.follow("secret set", "secret ls")[1]
    assert search() == "1.0.0 welcome"
    assert reader.follow("restart", "call")[1] == "1.0.0 welcome\n"

    wait_for(lambda: api.name in daemon.cli("audit", "--type", "connection").stdout, "the record")
    suggested, diff, _ = reader.follow("egress suggest", "up", "up")
    written = json.loads((scratch / "mcp.json").read_text())["mcpServers"]["github"]
    assert json.loads(suggested) == {"egress": written["egress"]}
    assert "with no restart" in diff and search() == "1.0.0 welcome"

    _, described, log, calls, summary, top = reader.follow(
        "ps", "inspect", "logs", "audit", "audit --summary", "top")
    assert json.loads(described)["name"] == "github" and "listening on stdio" in log
    assert "search_repositories" in calls and "search_repositories" in summary
    assert "CPU%" in top and "MEMORY" in top
    assert reader.blocks == []
