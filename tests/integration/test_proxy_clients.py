"""The official client and conformance suite, through the proxy.

BULKHEAD_TEST_LONG=1 adds the client with no policy, and the suite.
"""

import json
import os

import pytest

from harness import FIXTURES, NODE_MODULES, give, node_server_spec, python_spec, require_tool, run
from harness.wire import new_token

LONG = bool(os.environ.get("BULKHEAD_TEST_LONG"))
POLICIES = {"policy": {"deny": ["get-env"], "pin": True}, **({"open": {}} if LONG else {})}


@pytest.mark.parametrize("mode, path", [("streamableHttp", "mcp"), ("sse", "sse")])
@pytest.mark.parametrize("tools", POLICIES.values(), ids=list(POLICIES))
def test_the_official_client_reaches_server_everything(make_daemon, mode, path, tools):
    daemon = make_daemon(BULKHEAD_HOST_MOUNTS=NODE_MODULES)
    daemon.create(id="all", spec=node_server_spec(
        "server-everything", mode, transport="http", port=3001, environment={"PORT": "3001"},
        tools=tools,
    ))
    argv = [require_tool("node"), FIXTURES / "proxy_client.mjs", f"{daemon.url}/mcp/all/{path}"]
    seen = json.loads(run(argv, env={"TOKEN": new_token(daemon, "default")}).stdout)

    assert "hello" in seen["echo"] and seen["progress"] >= 2
    assert ("get-env" in seen["tools"]) == (seen["refusal"] is None) == (not tools)
    assert not tools or "does not allow" in seen["refusal"]


def conformance(url, revision, directory):
    directory.mkdir()
    run([
        require_tool("node"), NODE_MODULES / "conformance-next/dist/index.js", "server",
        "--url", url, "--requirements", revision, "--output-dir", give(directory),
    ], check=False)
    return {
        (path.parent.name.rsplit("-", 5)[0], check["id"], check["status"])
        for path in directory.glob("*/checks.json")
        for check in json.loads(path.read_text())
        if check["status"] != "INFO"
    }


@pytest.mark.skipif(not LONG, reason="runs the whole suite twice; set BULKHEAD_TEST_LONG=1")
@pytest.mark.parametrize("revision", ["2025-11-25", "2026-07-28"])
def test_the_proxy_passes_what_its_backend_passes(make_daemon, scratch, revision):
    """The backend is another daemon's bridge, since that passes the whole suite."""
    inner, outer = (make_daemon(BULKHEAD_AUTH="none") for _ in range(2))
    direct, behind = (inner.create(python_spec(FIXTURES / "conformance_server.py")) for _ in "ab")
    outer.cli("workspace", "set", "default", "--host-port", inner.port)
    relay = python_spec(FIXTURES / "relay_server.py", 8000, inner.port, transport="http", port=8000)
    outer.create(relay, id="relay")

    expected = conformance(direct.url, revision, scratch / "direct")
    assert len({scenario for scenario, _, status in expected if status == "SUCCESS"}) >= 30
    proxied = conformance(f"{outer.url}/mcp/relay{behind.path}", revision, scratch / "proxied")
    assert proxied == expected
