"""The stateless revision, translation between the eras, and what a shared process keeps apart."""

import json

import pytest

from harness import McpError, wait_for
from harness.bridge import META, Modern, Session, notice, puppet_spec, rpc, tool_call, value

UPDATED = "notifications/resources/updated"
CHANGED = "notifications/tools/list_changed"


@pytest.fixture(params=["legacy", "modern", "dual"])
def era(request):
    return request.param


@pytest.fixture
def create(module_daemon):
    instances = []

    def create(*arguments, **fields):
        instances.append(module_daemon.create(puppet_spec(*arguments, **fields)))
        return instances[-1]

    yield create
    for instance in instances:
        instance.delete()


def test_a_modern_client_gets_modern_results_from_any_server(create, era):
    client = Modern(create(era))
    found = client.request("server/discover")
    assert found["supportedVersions"] == ["2026-07-28"]
    assert found["_meta"][META + "serverInfo"]["name"] == "puppet"
    for result in (found, client.request("tools/list")):
        assert result["resultType"] == "complete" and {"ttlMs", "cacheScope"} <= set(result)

    missing = client.answer(rpc("resources/read", {"uri": "a://b"}, 1), expect=200)
    assert missing["error"]["code"] == -32602
    for method in ("nope", "ping", "initialize", "resources/subscribe"):
        assert client.answer(rpc(method, id=1), expect=404)["error"]["code"] == -32601

    params = client.seen("tools/call")[-1]["params"]
    assert params.get("_meta") == (None if era == "legacy" else client.meta)


def test_a_legacy_client_gets_legacy_results_from_any_server(create, era):
    instance = create(era)
    for version in ("2025-11-25", "2025-03-26"):
        session = Session(instance, {"sampling": {}}, version=version)
        assert (session.version, session.server["serverInfo"]["name"]) == (version, "puppet")
        assert set(session.request("tools/list")) == {"tools"}
        assert (
            session.request("ping") == session.request("logging/setLevel", {"level": "error"}) == {}
        )
        with pytest.raises(McpError) as refusal:
            session.request("resources/read", {"uri": "a://b"})
        assert refusal.value.code == -32002

    assert session.use("whoami")["era"] == ("modern" if era == "modern" else "legacy")
    if era == "modern":
        meta = session.seen("tools/call")[-1]["params"]["_meta"]
        assert (meta[META + "clientCapabilities"], meta[META + "logLevel"]) == (
            {"sampling": {}},
            "error",
        )


@pytest.mark.parametrize(
    "era, mode, processes",
    [
        ("legacy", "auto", 4),
        ("dual", "auto", 4),
        ("modern", "auto", 2),
        ("legacy", "shared", 1),
        ("dual", "shared", 1),
        ("modern", "shared", 1),
        ("legacy", "isolated", 5),
        ("modern", "isolated", 5),
    ],
)
def test_who_shares_a_process(module_daemon, create, era, mode, processes):
    instance = create(era, sessions=mode)
    token = module_daemon.cli("token", "create", "--workspace", "default").stdout.strip()
    clients = [Session(instance) for _ in range(3)]
    clients += [Modern(instance), Modern(instance), Modern(instance, token=token)]
    assert len({client.process() for client in clients}) == processes


def test_input_required_becomes_a_request_to_a_legacy_client(create):
    instance = create("modern", sessions="shared")
    asked, bystander = Session(instance, {"elicitation": {}}), Session(instance)
    held = bystander.hold("b")
    call = tool_call("ask", method="elicitation/create", params={"message": "who?"})

    stream = asked.open(call)
    question = stream.next()
    assert (question["method"], question["params"]) == ("elicitation/create", {"message": "who?"})
    asked.post({"jsonrpc": "2.0", "id": question["id"], "result": {"action": "accept"}}, expect=202)
    assert [value(message) for message in stream.rest()] == [{"result": {"action": "accept"}}]

    stream = asked.open(call)
    asked.post(
        {"jsonrpc": "2.0", "id": stream.next()["id"], "error": {"code": -1, "message": "no"}}
    )
    assert "refused" in stream.next()["error"]["message"]

    assert Modern(instance).answer(call)["result"]["resultType"] == "input_required"
    bystander.use("release")
    assert [value(message) for message in held.rest()] == ["b"]


def test_a_modern_client_cancels_by_leaving(create, era):
    client = Modern(create(era))
    leaving, staying = client.hold("leaving"), client.hold("staying")
    leaving.close()
    wait_for(lambda: client.seen("notifications/cancelled"), "the cancellation")
    first = next(call for call in client.seen("tools/call") if call["params"]["name"] == "hold")
    assert [m["params"]["requestId"] for m in client.seen("notifications/cancelled")] == [
        first["id"]
    ]
    client.use("release")
    assert [value(message) for message in staying.rest()] == ["staying"]


@pytest.mark.parametrize(
    "arguments, headers, status",
    [
        ({}, {}, 200),
        ({"region": None}, {}, 200),
        ({"region": "eu"}, {"mcp-param-REGION": "eu"}, 200),
        ({"region": "é\n"}, {"Mcp-Param-Region": "=?base64?w6kK?="}, 200),
        ({"deep": {"count": 42}}, {"Mcp-Param-Count": "42.0"}, 200),
        ({}, {"Mcp-Name": "=?base64?bWlycm9yZWQ=?="}, 200),
        ({"region": "eu"}, {}, 400),
        ({"region": "eu"}, {"Mcp-Param-Region": "EU"}, 400),
        ({}, {"Mcp-Param-Region": "eu"}, 400),
        ({"deep": {"count": 42}}, {"Mcp-Param-Count": "43"}, 400),
        ({}, {"Mcp-Name": "echo"}, 400),
        ({}, {"Mcp-Method": None}, 400),
        ({}, {"MCP-Protocol-Version": "2025-11-25"}, 400),
    ],
)
def test_headers_are_held_to_the_body(create, arguments, headers, status):
    client = Modern(create("dual", "paged"))
    answer = client.answer(tool_call("mirrored", **arguments), headers=headers, expect=status)
    assert value(answer) == arguments if status == 200 else answer["error"]["code"] == -32020
    calls = [call["params"]["name"] for call in client.seen("tools/call")]
    assert ("mirrored" in calls) == (status == 200)


def test_only_64_of_a_tools_mirrored_arguments_are_checked(create):
    """Each costs a pass over the arguments. `region`, `deep` and `count` come before these."""
    client = Modern(create("modern", "wide"))
    client.answer(tool_call("mirrored", p0="no header"), expect=400)
    client.answer(tool_call("mirrored", p60="no header"), expect=400)
    assert client.use("mirrored", p61="no header", bulk=[0] * 100_000)["p61"] == "no header"


def test_notices_reach_only_those_who_asked(create, era):
    instance = create(era, sessions="shared")
    a, b, modern = Session(instance), Session(instance), Modern(instance)
    a.request("resources/subscribe", {"uri": "x://a"})
    b.request("resources/subscribe", {"uri": "x://b"})
    streams = {
        "a": a.listen(),
        "b": b.listen(),
        "uri": modern.listen(1, resourceSubscriptions=["x://a"]),
        "tools": modern.listen(1, toolsListChanged=True),
    }
    for method, params in [
        (UPDATED, {"uri": "x://a"}),
        (CHANGED, {"last": 1}),
        (UPDATED, {"uri": "x://b"}),
    ]:
        a.use("notify", method=method, params=params)

    tag = {"_meta": {META + "subscriptionId": 1}}
    assert [streams["a"].next()["params"] for _ in range(2)] == [{"uri": "x://a"}, {"last": 1}]
    assert [streams["b"].next()["params"] for _ in range(2)] == [{"last": 1}, {"uri": "x://b"}]
    assert streams["uri"].next()["params"] == {"uri": "x://a", **tag}
    assert streams["tools"].next()["params"] == {"last": 1, **tag}


def test_the_last_subscriber_unsubscribes_upstream(create):
    instance = create("legacy", sessions="shared")
    a, b = Session(instance), Session(instance)
    for session in (a, b):
        session.request("resources/subscribe", {"uri": "x://a"})
    a.request("resources/unsubscribe", {"uri": "x://a"})
    assert a.seen("resources/unsubscribe") == []
    b.close()
    assert [message["params"] for message in a.seen("resources/unsubscribe")] == [{"uri": "x://a"}]


def test_a_server_ends_a_listen(create):
    client = Modern(create("modern"))
    stream = client.listen("mine", toolsListChanged=True)
    client.use("end_listens")
    [end] = stream.rest()
    assert end["id"] == end["result"]["_meta"][META + "subscriptionId"] == "mine"


def test_a_listen_outlives_its_process(create, era):
    client = Modern(create(era))
    stream = client.listen(7, resourceSubscriptions=["x://a"])
    assert client.answer(tool_call("exit"))["error"]["code"] == -32603
    client.use("notify", method=UPDATED, params={"uri": "x://a"})
    assert stream.next()["params"] == {"uri": "x://a", "_meta": {META + "subscriptionId": 7}}


def test_a_shared_process_logs_to_a_client_only_when_it_can_be_no_other(create):
    instance = create("legacy", sessions="shared")
    a, b = Session(instance), Session(instance)
    lines = [notice("message", level=level, data=level) for level in ("debug", "error")]

    def logs(client, **meta):
        call = tool_call("emit", lines=lines)
        call["params"]["_meta"] = meta
        return [message["params"]["data"] for message in client.post(call).messages()[:-1]]

    a.request("logging/setLevel", {"level": "info"})
    assert (logs(a), logs(b)) == (["error"], ["debug", "error"])
    assert logs(Modern(instance)) == []
    assert logs(Modern(instance), **{META + "logLevel": "info"}) == ["error"]

    held = b.hold("b")
    assert logs(a) == []
    b.use("release")
    assert len(held.rest()) == 1


def test_tasks_on_a_shared_process_belong_to_their_session(create):
    instance = create("legacy", sessions="shared")
    a, b = Session(instance), Session(instance)
    for session, name in [(a, "a"), (b, "b")]:
        session.request(
            "tools/call",
            {
                "name": "task",
                "arguments": {"name": name},
                "task": {},
                "_meta": {"progressToken": name},
            },
        )
    assert a.request("tasks/list") == {"tasks": [{"taskId": "a"}]}
    assert a.request("tasks/get", {"taskId": "a"}) == {}
    with pytest.raises(McpError, match="not found"):
        a.request("tasks/get", {"taskId": "b"})

    token = a.seen("tools/call")[1]["params"]["_meta"]["progressToken"]
    a.use("emit", lines=[notice("progress", progressToken=token, progress=9)])
    assert b.listen().next()["params"] == {"progressToken": "b", "progress": 9}


@pytest.mark.parametrize("era", ["legacy", "modern"])
def test_a_subscription_that_cannot_be_kept_is_refused(create, era):
    session = Session(create(era, sessions="shared"))
    *kept, extra = [{"uri": f"x://{number}/" + "x" * 4000} for number in range(17)]
    for params in kept:
        session.request("resources/subscribe", params)
    with pytest.raises(McpError, match="unsubscribe from others"):
        session.request("resources/subscribe", extra)
    session.request("resources/unsubscribe", kept[0])
    assert session.request("resources/subscribe", extra) == {}


def test_calls_that_wait_for_input_hold_only_so_much(make_daemon):
    session = Session(make_daemon(BULKHEAD_MAX_BODY_SIZE="64k").create(puppet_spec("modern")))
    result = {
        "resultType": "input_required",
        "inputRequests": {"q": {"method": "roots/list"}},
        "requestState": "x" * 50_000,
    }
    line = '{"jsonrpc":"2.0","id":$ID,"result":%s}' % json.dumps(result)

    def park(id):
        return tool_call("emit", id, lines=[line], answer=False)

    streams = [session.open(park(id)) for id in (1, 2)]
    assert [stream.next()["method"] for stream in streams] == ["roots/list"] * 2
    assert "too much" in session.answer(park(3), expect=503)["error"]["message"]
    session.post(rpc("notifications/cancelled", {"requestId": 1}), expect=202)
    assert session.open(park(4)).next()["method"] == "roots/list"


@pytest.mark.parametrize("asked", ["2026-07-28", "2099-01-01"])
def test_a_handshake_settles_on_a_revision_that_has_sessions(create, asked):
    session = Session(create("legacy"), version=asked)
    assert (session.version, session.use("echo")) == ("2025-11-25", {})
