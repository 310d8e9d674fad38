"""/mcp: all of a caller's servers as one."""

import http.client
import json
import re
from types import SimpleNamespace

import pytest

from harness import (FIXTURES, NODE_MODULES, Api, McpClient, McpError, example_spec,
                     node_server_spec, peers, python_spec, wait_for)
from harness.bridge import (Modern, Session, SseSession, notice, puppet_spec, retry, rpc, tool_call,
                            value)
from harness.provider import Provider
from harness.wire import EVENTS_HEAD, http_spec, script, stdio_spec

LONG = "read.the/whole document and say what it is about in brief"
ODD_SERVER = """
import json, sys
def tool(name, **more): return {"name": name, "inputSchema": {"type": "object"}, **more}
TOOLS = [tool(%r), tool("a.b"), tool("a_b"), {"name": "shapeless"}, 7,
         tool("app", _meta={"ui": {"resourceUri": "ui://app/page"}})]
for line in sys.stdin:
    request = json.loads(line)
    params, method = request.get("params", {}), request["method"]
    result = {
        "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}},
                       "serverInfo": {"name": "odd", "version": "1"}},
        "tools/list": {"tools": TOOLS, "nextCursor": "again"},
        "tools/call": {"content": [{"type": "text", "text": params.get("name")},
                                   {"type": "resource_link", "name": "n", "uri": "file:///a"}],
                       "structuredContent": {"uri": "file:///a"}},
        "resources/read": {"contents": [{"uri": params.get("uri"), "text": params.get("uri")}]},
    }.get(method)
    if "id" in request:
        answer = {"result": result} if result else {"error": {"code": -32601, "message": "no"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
""" % LONG


@pytest.fixture(scope="module")
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def site(make_module_daemon, provider):
    daemon = make_module_daemon(BULKHEAD_HOST_MOUNTS=NODE_MODULES, **provider.settings)
    daemon.cli("workspace", "set", "acme", "--members", "group:staff")
    daemon.cli("workspace", "set", "labs", "--members", "group:labs")
    daemon.create(id="notes", workspace="acme")
    daemon.create(puppet_spec("legacy", "paged"), id="old", workspace="acme")
    daemon.create(puppet_spec("modern"), id="new", workspace="labs")
    return daemon


def at(daemon, query=""):
    """Stands in for an instance."""
    return SimpleNamespace(daemon=daemon, path="/mcp" + (query and "?" + query))


def token_of(daemon, workspace, **fields):
    return daemon.api.post("/tokens", {"workspace_id": workspace, **fields}, expect=201).json


def servers(client):
    return {name.partition("__")[0] for name in client.tools()}


def test_each_caller_has_their_own_servers(site, provider):
    for groups, expected in [((), set()), (("staff",), {"notes", "old"}),
                             (("staff", "labs"), {"notes", "old", "new"})]:
        client = Session(at(site), token=provider.token("dev@example.com", *groups))
        assert servers(client) == expected
    assert client.use("new__echo", a=1) == client.use("old__echo", a=1) == {"a": 1}
    assert {"old__advance", "old__whoami"} <= set(client.tools()), "both pages"

    other = Session(at(site), token=token_of(site, "labs")["token"])
    assert servers(other) == {"new"}
    with pytest.raises(McpError, match="none of your tools"):
        other.call("notes__echo")
    other.session_id = client.session_id
    other.post(rpc("ping", id=1), expect=404)


def test_the_member_judges_and_audits_by_its_own_names(site, provider):
    spec = example_spec(access=[{"who": "group:staff", "tools": ["echo"]}])
    instance = site.create(spec, "narrow", "acme")
    client = Session(at(site, "servers=narrow"), token=provider.token("ann@example.com", "staff"))
    assert client.tools() == ["narrow__echo"]
    assert "hi" in client.text("narrow__echo", {"message": "hi"})
    with pytest.raises(McpError, match='does not give you "add"'):
        client.call("narrow__add")

    def calls():
        lines = map(json.loads, site.api.get("/audit?instance=narrow").text.splitlines())
        return [(line["user"], line["tool"], line["outcome"]) for line in lines if "tool" in line]

    wait_for(lambda: len(calls()) == 2, "the audit log")
    assert calls() == [("ann@example.com", "echo", "ok"), ("ann@example.com", "add", "denied")]
    instance.delete()


def test_servers_narrows_it(site):
    client = Session(at(site, "servers=notes,new"))
    assert servers(client) == {"notes", "new"}
    with pytest.raises(McpError, match="none of your tools"):
        client.call("old__echo")
    with pytest.raises(McpError, match='404.*"nots.", which is none'):
        Session(at(site, "servers=nots"))
    with pytest.raises(McpError, match="400"):
        Session(at(site, "servers="))


def test_search(site):
    client = Session(at(site, "search=1"))
    assert client.tools() == ["search_tools", "call_tool"]

    def search(**arguments):
        found = json.loads(client.text("search_tools", arguments))["tools"]
        assert all("inputSchema" in tool for tool in found)
        return [tool["name"] for tool in found]

    assert search(query="Notes: add", limit=1) == ["notes__add"]
    assert search(query="whoami") == ["new__whoami", "notes__whoami", "old__whoami"]
    assert search(query="zebra") == []
    assert client.text("call_tool", {"name": "notes__add", "arguments": {"a": 1, "b": 2}}) == "3"
    for tool in ("search_tools", "call_tool", "notes__add"):
        with pytest.raises(McpError) as refusal:
            client.call(tool)
        assert refusal.value.code == -32602


def test_names_and_uris(site, scratch):
    (scratch / "odd.py").write_text(ODD_SERVER)
    instance = site.create(python_spec(scratch / "odd.py"), "odd", "acme", "7 Odd")
    client = Session(at(site, "servers=odd"))
    tools = client.request("tools/list")["tools"]
    names = [tool["name"] for tool in tools]
    assert len(set(names)) == len(names) == 4, "without the malformed, and the loop's second page"
    assert all(re.fullmatch(r"server-7-odd__[\w-]{1,34}", name) for name in names)

    unlisted = Session(at(site, "servers=odd"), token=token_of(site, "acme")["token"])
    assert [unlisted.text(name) for name in names] == [LONG, "a.b", "a_b", "app"]
    result = client.call(names[0])
    assert result["structuredContent"] == {"uri": "file:///a"}
    for shown, own in [(result["content"][1]["uri"], "file:///a"),
                       (tools[3]["_meta"]["ui"]["resourceUri"], "ui://app/page")]:
        assert shown in ("server-7-odd+file:///a", "ui://server-7-odd+app/page")
        assert client.request("resources/read", {"uri": shown})["contents"] == [
            {"uri": shown, "text": own}]
    with pytest.raises(McpError, match="none of your resources"):
        client.request("resources/read", {"uri": "file:///a"})
    instance.delete()


def test_a_namesake_renames_only_its_namesake_and_clients_are_told(site):
    client = Session(at(site))
    assert servers(client) == {"notes", "old", "new"}
    process, stream = client.use("old__whoami")["name"], client.listen()
    twin = site.create(id="twin", workspace="labs", name="Old")
    stream.until("notifications/tools/list_changed")
    assert servers(client) == {"notes", "old-acme", "old-labs", "new"}
    assert client.use("old-acme__whoami")["name"] == process
    with pytest.raises(McpError, match="none of your tools"):
        client.call("old__echo")
    twin.delete()
    assert servers(client) == {"notes", "old", "new"}
    stream.close()


@pytest.mark.parametrize("member", ["old", "new"])
@pytest.mark.parametrize("kind", [Session, Modern])
def test_progress_and_cancellation(site, kind, member):
    client = kind(at(site), token=token_of(site, "acme" if member == "old" else "labs")["token"])

    def cancellations():
        seen = client.use(f"{member}__whoami")["seen"]
        return sum(message.get("method") == "notifications/cancelled" for message in seen)

    before = cancellations()
    stream = client.open(tool_call(f"{member}__hold", "mine", token="t", tag="x"))
    assert stream.next()["params"] == {"progressToken": "t", "progress": 1}
    if kind is Session:
        client.post(rpc("notifications/cancelled", {"requestId": "mine"}), expect=202)
    stream.close()
    wait_for(lambda: cancellations() == before + 1, "the member to hear of it")


@pytest.mark.parametrize("member", ["old", "new"])
def test_a_members_question(site, member):
    question = {"message": "?", "requestedSchema": {"type": "object", "properties": {}}}
    call = tool_call(f"{member}__ask", method="elicitation/create", params=question)
    answer = {"action": "accept", "content": {}}

    legacy = Session(at(site), {"elicitation": {}})
    stream = legacy.open(call)
    asked = stream.until("elicitation/create")
    legacy.post({"jsonrpc": "2.0", "id": asked["id"], "result": answer}, expect=202)
    assert value(stream.rest()[-1])["result"] == answer

    modern = Modern(at(site), {"elicitation": {}})
    asked = modern.answer(call)["result"]
    assert value(modern.answer(retry(call, asked, answer)))["result"] == answer


def test_a_members_notices(site):
    client = Session(at(site))
    stream = client.listen()
    client.request("resources/subscribe", {"uri": "old+test://a"})
    client.use("old__notify", method="notifications/resources/updated", params={"uri": "test://a"})
    assert stream.until("notifications/resources/updated")["params"] == {"uri": "old+test://a"}
    client.use("old__upgrade", for_good=False)
    client.use("old__emit", lines=[notice("tools/list_changed")])
    stream.until("notifications/tools/list_changed")
    wait_for(lambda: "old__added" in client.tools(), "the new list, if the member is slow")
    assert "old__added" not in Session(at(site)).tools()
    stream.close()


def test_http_and_sse(site):
    client = SseSession(at(site), "/mcp?servers=new")
    assert value(client.answer(tool_call("new__echo", a=1))) == {"a": 1}
    assert "error" in client.answer(tool_call("old__echo"))
    client.stream.close()


def test_a_member_with_a_port_and_one_that_fails(site):
    spec = node_server_spec("server-everything", "streamableHttp", port=3001, transport="http",
                            environment={"PORT": "3001"})
    web = site.create(spec, "web", "acme")
    client = Session(at(site))
    tools = client.tools()
    assert "hi" in client.text("web__echo", {"message": "hi"})
    assert "web__simple-prompt" in str(client.request("prompts/list"))

    site.cli("stop", "web")
    assert client.tools() == tools
    with pytest.raises(McpError, match='the server "web" failed: .*stopped'):
        client.call("web__echo")
    assert "hi" in client.text("notes__echo", {"message": "hi"})
    site.cli("start", "web")
    assert "hi" in client.text("web__echo", {"message": "hi"}), "in a new session with it"
    web.delete()


def test_a_member_with_a_port_that_has_no_handshake(site):
    spec = python_spec(FIXTURES / "stateless_server.py", transport="http", port=8000)
    instance = site.create(spec, "stateless", "acme")
    client = Session(at(site, "servers=stateless"))
    assert client.text("stateless__first") == "first", "its answer is the Mcp-Name header"
    assert client.text("stateless__a\r\nb") == "=?base64?YQ0KYg==?="
    instance.delete()


def test_a_member_that_hangs_keeps_its_last_list(site):
    instance = site.create(puppet_spec(), "hung", "acme")
    client = Session(at(site))
    tools = client.tools()
    client.use("hung__freeze")
    assert client.tools() == tools and "hung__echo" in tools
    instance.delete()


def test_connecting_and_listing_wake_nothing(site):
    instance = site.create(python_spec(FIXTURES / "conformance_server.py", idle_timeout="200ms"),
                           "sleeper", "quiet")
    wait_for(lambda: instance.get()["state"] == "sleeping", "sleep")
    launches, token = site.log().count("running after"), token_of(site, "quiet")["token"]
    for client in (Session(at(site), {"roots": {}}, token), Modern(at(site), token=token)):
        assert "sleeper__test_simple_text" in str(client.request("tools/list"))
        for method in ("prompts/list", "resources/list", "resources/templates/list"):
            client.request(method)
    assert (instance.get()["state"], site.log().count("running after")) == ("sleeping", launches)
    assert "content" in client.answer(tool_call("sleeper__test_simple_text"))["result"]
    wait_for(lambda: site.log().count("running after") > launches, "the call's launch")
    instance.delete()


def offer(instance, *tools):
    """Gives a pliable server these tools, beside `control`."""
    tools = [{"inputSchema": {"type": "object"}, **tool} for tool in tools]
    instance.connect().request("fixture/offer", {"tools": tools})


def test_a_sleeping_member_with_a_port_is_listed_as_it_last_was(make_daemon):
    daemon = make_daemon()
    daemon.cli("workspace", "set", "acme", "--members", "user:ann,user:bo")
    access = [{"who": "user:ann", "tools": ["read_*"]}, {"who": "user:bo"}]
    spec = http_spec(idle_timeout="200ms", access=access, tools={"deny": ["control"], "pin": True})
    web = daemon.create(spec, "web", "acme")

    def list_anew(user):
        """Through a new hub. Also says whether that woke the server."""
        wait_for(lambda: web.get()["state"] == "sleeping", "sleep")
        launches = daemon.log().count("running after")
        tools = Session(at(daemon), token=token_of(daemon, "acme", user=user)["token"]).tools()
        wait_for(lambda: web.get()["state"] == "sleeping", "sleep")
        return tools, daemon.log().count("running after") > launches

    reading = ["web__read_file", "web__read_dir"]
    assert list_anew("ann") == (reading, True), "nothing is known of it yet"
    assert list_anew("bo") == ([*reading, "web__delete"], False)
    wait_for(lambda: not daemon.pids("worker"), "its worker to leave")
    assert list_anew("ann") == (reading, False)

    # A client's own list is not kept, and the kept one must not undo what it has shown of a pin.
    # A call is left open meanwhile, since the server would forget the offer in its sleep.
    unanswered = script(EVENTS_HEAD, {"hold": "awake"})
    with daemon.api.open("POST", web.path, rpc("ping", id=1), headers=unanswered):
        offer(web, {"name": "read_file", "description": "changed"})
        assert web.connect().tools() == []
    wait_for(lambda: web.get()["state"] == "sleeping", "sleep")
    assert list_anew("ann") == (reading, True)

    daemon.api.put("/instances/web", {"json_spec": {**spec, "environment": {"A": "b"}}}, expect=200)
    assert list_anew("ann") == (reading, True), "it may be another server now"


def test_an_item_for_which_clients_would_refuse_the_list_is_left_out(site):
    instance = site.create(stdio_spec(sessions="shared"), "sloppy", "acme")
    full = {"annotations": {}, "_meta": {}, "icons": [],
            "inputSchema": {"type": "object", "properties": {}, "required": []}}
    offer(instance, {"name": "full", **full}, {"name": "full"},
          *({"name": key, key: None} for key in full),
          *({"name": key, "inputSchema": {"type": "object", key: None}}
            for key in ("properties", "required")))
    assert Session(at(site, "servers=sloppy")).tools() == ["sloppy__control", "sloppy__full"]
    instance.delete()


@pytest.mark.parametrize("how", ["revoke", "user rm"])
def test_it_ends_with_its_caller(site, provider, how):
    made = token_of(site, "acme")
    token = made["token"] if how == "revoke" else provider.token("leaver@example.com", "staff")
    before = set(site.pids("hub"))
    client = Session(at(site), token=token)
    (hub,) = set(site.pids("hub")) - before
    stream = client.open(tool_call("old__hold", token=1, tag="x"))
    stream.next()

    if how == "revoke":
        site.api.delete(f"/tokens/{made['id']}", expect=200)
    else:
        site.cli("user", "rm", "leaver@example.com")
    try:
        assert stream.rest() == []
    except (http.client.IncompleteRead, ConnectionError):
        pass
    wait_for(lambda: hub not in site.pids("hub"), "the hub to end")
    client.post(rpc("ping", id=1), expect=401)
    assert before <= set(site.pids("hub"))


def test_it_outlives_a_reload_and_a_hub_is_replaced(site):
    before = set(site.pids("hub"))
    api = Api(site.port, token_of(site, "acme")["token"])
    client = McpClient(api, "/mcp")
    process = json.loads(client.text("old__whoami"))["name"]
    site.reload()
    assert json.loads(client.text("old__whoami"))["name"] == process

    (hub,) = set(site.pids("hub")) - before
    peers.kill(site, hub)
    wait_for(lambda: client.post(rpc("ping", id=1)).status == 404, "the session to be gone")
    assert servers(McpClient(api, "/mcp")) == {"notes", "old"}


def test_config_all(site, daemon):
    def entry(host, *options):
        return json.loads(host.cli("config", "--all", *options).stdout)["mcpServers"]["bulkhead"]

    def reaches(*options):
        token = entry(site, *options)["headers"]["Authorization"].removeprefix("Bearer ")
        return servers(Session(at(site), token=token))

    assert entry(site) == {"type": "http", "url": site.url + "/mcp"}
    assert reaches("--workspace", "labs") == {"new"}
    site.cli("workspace", "set", "acme", "--members", "group:staff,user:bo")
    assert reaches("--user", "bo") == {"notes", "old"}

    assert entry(daemon, "--no-token")["headers"] == {"Authorization": "Bearer TOKEN"}
    for args, reason in [(["--all"], "--workspace or --user"), ([], "or give --all"),
                         (["--all", "notes"], "or give --all")]:
        assert reason in daemon.cli("config", *args, check=False).stderr
