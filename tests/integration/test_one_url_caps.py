"""The bounds of /mcp, each at its limit and one past it."""

import contextlib
import json

import pytest

from harness import Api, McpClient, McpError, peers, python_spec, wait_for
from harness.bridge import Session, puppet_spec, rpc, tool_call, value
from harness.wire import new_token

ENDLESS_SERVER = """
import json, sys
for request in map(json.loads, sys.stdin):
    page = int(request.get("params", {}).get("cursor", 0))
    tool = {"name": f"t{page}", "inputSchema": {"type": "object"},
            "description": "x" * int(sys.argv[1])}
    result = {
        "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}},
                       "serverInfo": {"name": "endless", "version": "1"}},
        "tools/list": {"tools": [tool], "nextCursor": str(page + 1)},
    }.get(request["method"], {})
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


class Everything:
    """Stands in for an instance."""

    def __init__(self, daemon, query=""):
        self.daemon, self.path = daemon, "/mcp" + query


def is_alive(client):
    return client.post(rpc("ping", id="ping")).status == 200


def test_the_longest_unused_of_17_queries_loses_its_sessions(daemon):
    daemon.create(id="notes", workspace="queries")
    api = Api(daemon.port, new_token(daemon, "queries"))
    clients = [McpClient(api, "/mcp?servers=notes" + ",notes" * n) for n in range(16)]
    assert is_alive(clients[0])
    McpClient(api, "/mcp")
    assert all(map(is_alive, [clients[0], *clients[2:]]))
    assert not is_alive(clients[1])


def test_an_endless_list_is_cut_and_a_long_one_has_pages(daemon, scratch):
    (scratch / "endless.py").write_text(ENDLESS_SERVER)
    for name, size in ("a", 1_000_000), ("b", 1_000_000), ("c", 0):
        daemon.create(python_spec(scratch / "endless.py", size), name, "lists")
    client = Session(Everything(daemon), token=new_token(daemon, "lists"))

    def pages():
        first = client.request("tools/list")
        if "nextCursor" not in first:
            return None
        second = client.request("tools/list", {"cursor": first["nextCursor"]})
        return [[tool["name"] for tool in page["tools"]] for page in (first, second)]

    expected = [[f"{name}__t{n}" for name in "ab" for n in range(4)],
                [f"c__t{n}" for n in range(100)]]
    wait_for(lambda: pages() == expected, "4 MiB of each of two, and 100 pages of the third")


def test_a_member_has_32_questions_unanswered_and_silences_no_other(daemon):
    for name in "curious", "modest":
        daemon.create(puppet_spec(), name, "questions")
    client = Session(Everything(daemon), {"elicitation": {}}, new_token(daemon, "questions"))
    lines = [json.dumps(rpc("elicitation/create", {"message": "?"}, n)) for n in range(64)]
    *questions, _ = client.open(tool_call("curious__emit", lines=lines)).rest()
    assert len(client.open(tool_call("modest__emit", 2, lines=lines[:1])).rest()) == 2
    assert len(questions) == 32

    def answers():
        return [(message["id"], "error" in message)
                for message in client.use("curious__whoami")["seen"] if "method" not in message]

    client.post({"jsonrpc": "2.0", "id": questions[0]["id"], "result": {}}, expect=202)
    wait_for(lambda: sorted(answers()) == [(0, False), *((n, True) for n in range(32, 64))],
             "an answer, and the refusals")


def test_a_hub_has_512_requests_open_on_a_front(make_daemon):
    daemon = make_daemon()
    instance = daemon.create(puppet_spec(sessions="shared"), "busy")
    with peers.stopped(*list(peers.fronts(daemon))[1:]), contextlib.ExitStack() as stack:
        client = Session(Everything(daemon))
        client.use("busy__echo")
        for n in range(511):  # and the stream of its notices
            stream = client.open(tool_call("busy__hold", f"h{n}", token=n, tag="x"))
            stack.callback(stream.close)
            assert stream.next()["params"]["progressToken"] == n
        with pytest.raises(McpError, match="too many calls and streams"):
            client.call("busy__echo")
        assert Session(instance).use("release") == 511
        assert value(stream.rest()[-1]) == "x"
    assert client.use("busy__echo", a=1) == {"a": 1}


def test_the_oldest_of_a_workspaces_65_hubs_gives_way(make_daemon):
    daemon = make_daemon()

    def connect(workspace):
        token = daemon.api.post("/tokens", {"workspace_id": workspace}, expect=201).json["token"]
        return McpClient(Api(daemon.port, token), "/mcp")

    neighbour = connect("other")
    clients = [connect("acme") for _ in range(64)]
    assert is_alive(clients[0])
    (oldest, *rest) = *clients, connect("acme")
    assert all(map(is_alive, [neighbour, *rest]))
    wait_for(lambda: len(daemon.pids("hub")) == 65, "one hub to end")
    assert not is_alive(oldest)


def test_a_caller_with_1025_servers_is_told_to_narrow_them(make_daemon):
    daemon = make_daemon(MAX_CONTAINERS=2000)
    unstarted = puppet_spec(per_user=True, environment={"KEY": "${user_secret:KEY}"})

    def add(n):
        order = {"instance_id": f"s{n}", "name": f"s{n}", "workspace_id": f"w{n % 32}",
                 "json_spec": unstarted}
        daemon.api.post("/instances", order, expect=201)

    for n in range(1024):
        add(n)
    connected = Session(Everything(daemon))
    add(1024)
    with pytest.raises(McpError, match="409.*up to 1024 servers"):
        Session(Everything(daemon))
    assert is_alive(connected)
    assert is_alive(Session(Everything(daemon), token=new_token(daemon, "w0")))
