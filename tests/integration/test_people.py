"""People, with a provider and without: their tokens, their teams, `access`, and their leaving."""

import contextlib
import http.client
import json
import sqlite3

import pytest

from harness import BULKHEAD, Api, McpError, Process, example_spec, shell_spec, wait_for
from harness.provider import Provider
from harness.wire import http_spec, script


@pytest.fixture(scope="module")
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def site(make_module_daemon, provider):
    daemon = make_module_daemon(**provider.settings)
    daemon.cli("workspace", "set", "acme", "--members", "group:staff", "--managers", "group:leads")
    daemon.notes = daemon.create(id="notes", workspace="acme")
    return daemon


def new_token(daemon, *options):
    return Api(daemon.port, daemon.cli("token", "create", *options).stdout.strip())


def listed(daemon, what, name):
    rows = json.loads(daemon.cli(what, "ls", "--json").stdout)
    return next((row for row in rows if row["name"] == name), None)


@contextlib.contextmanager
def cut_off(api, path, headers=None):
    """Opens a stream, which must have been cut by the end of the block."""
    with api.open("GET", path, headers=headers) as stream:
        assert stream.status == 200
        yield
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            stream.read()


def stream_of(client):
    return cut_off(client.api, client.path, client.headers())


def test_without_a_provider_a_token_is_the_person(make_daemon):
    daemon = make_daemon(WARM_POOL_SIZE=0)
    daemon.cli("workspace", "set", "a", "--members", "user:Dev@example.com")
    daemon.cli("workspace", "set", "b", "--managers", "user:dev@example.com")
    first, _, hidden = (daemon.create(id=f"in-{name}", workspace=name) for name in "abc")
    api = new_token(daemon, "--user", "dev@example.com", "--expires", "90d", "--name", "laptop")
    assert "last_used_at" not in listed(daemon, "token", "laptop")

    first.connect(api.token).text("echo", {"message": "hi"})
    api.post(hidden.path, {}, expect=404)
    api.get("/instances", expect=403)
    wait_for(lambda: "echo" in daemon.cli("audit", "--user", "dev@example.com").stdout, "its line")
    assert "dev@example.com" in daemon.cli("audit").stdout

    api.post("/me/tokens", {"role": "manage"}, expect=403)
    made = api.post("/me/tokens", {"expires_in": "365d"}, expect=201).json
    daemon.restart()
    row = listed(daemon, "token", "laptop")
    assert (row["user"], row["created_by"]) == ("dev@example.com", "local")
    assert made["expires_at"] == row["expires_at"] > row["last_used_at"]
    me = api.get("/me", expect=200).json
    assert me["workspaces"] == [{"id": "a", "role": "call"}, {"id": "b", "role": "call"}]
    assert [server["instance_id"] for server in me["servers"]] == ["in-a", "in-b"]
    assert listed(daemon, "user", "dev@example.com")["tokens"] == 2


def test_a_token_expires(site):
    api = new_token(site, "--workspace", "acme", "--expires", "1ms")
    assert "expired at" in api.get("/me", expect=401).text
    for time in ("0", "soon"):
        site.api.post("/tokens", {"workspace_id": "acme", "expires_in": time}, expect=400)


def test_only_the_admin_or_that_person_makes_a_persons_token(site, provider):
    lead = Api(site.port, provider.token("lead", "leads"))
    for api in (lead, new_token(site, "--workspace", "acme", "--role", "manage")):
        api.post("/tokens", {"workspace_id": "acme", "user": "dev"}, expect=403)
        api.post("/tokens", {"user": "dev"}, expect=403)
    lead.post("/me/tokens", {"user": "dev"}, expect=400)
    lead.post("/me/tokens", {"expires_in": "366d"}, expect=400)
    own = lead.post("/tokens", {"user": "lead", "role": "manage"}, expect=201).json
    assert own["expires_at"]
    lead.with_token(own["token"]).post("/tokens", {"user": "lead"}, expect=403)
    lead.with_token(own["token"]).post("/me/tokens", {}, expect=403)
    lead.delete(f"/me/tokens/{own['id']}", expect=200)
    lead.with_token(own["token"]).get("/me", expect=401)


def test_a_personal_token_has_the_groups_of_the_last_sign_in(site, provider):
    made = Api(site.port, provider.token("mover", "staff")).post("/me/tokens", {}, expect=201)
    client = site.notes.connect(made.json["token"])
    with stream_of(client):
        Api(site.port, provider.token("mover", "sales")).get("/me", expect=200)
    wait_for(lambda: client.api.post(client.path, {}).status == 404, "every front to know")


def test_a_manager_of_several_workspaces_names_one(site, provider):
    api = Api(site.port, provider.token("both"))
    definition = {"instance_id": "theirs", "name": "theirs", "json_spec": example_spec()}
    site.cli("workspace", "set", "one", "--managers", "user:both")
    assert api.post("/instances", definition, expect=201).json["workspace_id"] == "one"
    site.cli("workspace", "set", "two", "--managers", "user:both")
    assert "several" in api.post("/instances", definition, expect=400).text
    api.post("/containers", {"service_name": "loose", "image": "-"}, expect=404)
    with cut_off(api, "/instances/theirs/logs?follow=1"):
        site.cli("workspace", "set", "one", "--managers", "", "--members", "user:both")
    with stream_of(type(site.notes)(site, "theirs", "one", None).connect(api.token)):
        site.cli("workspace", "set", "one", "--members", "")
    site.cli("workspace", "set", "one", "--managers", "user:both")
    api.delete("/instances/theirs", expect=200)

    site.cli("workspace", "rm", "one")
    site.create(id="successor", workspace="one")
    api.post("/mcp/successor/mcp", {}, expect=404)
    assert "user:NAME" in site.cli("workspace", "set", "one", "--members", "x", check=False).stderr


def test_access_narrows_an_instance_and_its_tools(site, provider):
    access = [{"who": "group:support", "tools": ["ec*"]}, {"who": "user:senior"},
              {"who": "user:onlooker", "tools": []}]
    instance = site.create(example_spec(access=access), workspace="acme")
    everything = instance.mcp.tools()
    other = next(tool for tool in everything if tool != "echo")

    def connect(*person):
        return instance.connect(provider.token(*person))

    support = connect("agent", "staff", "support")
    assert support.tools() == ["echo"] and support.text("echo", {"message": "hi"})
    with pytest.raises(McpError, match="access does not give you"):
        support.call(other)
    servers = support.api.get("/me").json["servers"]
    assert [s["allowed_tools"] for s in servers if s["instance_id"] == instance.id] == [["ec*"]]
    assert connect("onlooker", "staff").tools() == []
    assert connect("senior", "staff", "support").tools() == everything
    assert connect("lead", "leads").tools() == everything
    assert instance.connect(new_token(site, "--workspace", "acme").token).tools() == everything
    for outsider in (("plain", "staff"), ("agent", "support")):
        api = Api(site.port, provider.token(*outsider))
        api.post(instance.path, {}, expect=404)
        assert instance.id not in api.get("/me").text

    with stream_of(support):
        site.api.put(f"/instances/{instance.id}",
                     {"name": instance.id, "json_spec": example_spec(access=[])}, expect=200)
    support.api.post(instance.path, {}, expect=404)


def test_access_holds_for_a_proxied_server(site, provider):
    instance = site.create(http_spec(access=[{"who": "group:staff", "tools": ["a"]}]),
                           workspace="acme")
    api = Api(site.port, provider.token("dev", "staff"))
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "result": {"tools": [{"name": n} for n in "ab"]}})
    answer = script("HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n"
                    f"Content-Length: {len(body)}\r\n\r\n{body}")

    def send(method, **params):
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return api.post(instance.path, message, headers=answer).json

    assert send("tools/list")["result"]["tools"] == [{"name": "a"}]
    assert "result" in send("tools/call", name="a")
    assert "error" in send("tools/call", name="b")


@pytest.mark.parametrize("access, fault", [
    ("group:staff", "must be a list"), (["group:staff"], "must be a list"),
    ([{"who": "staff"}], "user:NAME"), ([{"who": "group:a", "tool": []}], "tool is unknown"),
    ([{"who": "group:a", "tools": ["a\n*"]}], "newline"),
])
def test_a_faulty_access_is_refused(site, access, fault):
    assert fault in site.post_instance(example_spec(access=access), expect=400).text


def test_a_managers_command_ends_with_their_role(site, provider):
    instance = site.create(shell_spec(), workspace="ops")
    site.cli("workspace", "set", "ops", "--managers", "user:operator")
    env = {"BULKHEAD_URL": site.url, "BULKHEAD_TOKEN": provider.token("operator")}
    argv = [BULKHEAD, "exec", instance.id, "--", "sh", "-c", "echo begun; sleep 1d"]
    with Process(argv, env) as command:
        command.wait_output("begun")
        site.cli("workspace", "set", "ops", "--managers", "")
        assert command.wait() != 0


def test_user_rm_ends_all_that_a_person_has(make_daemon, provider):
    daemon = make_daemon(WARM_POOL_SIZE=0, **provider.settings)
    name = "leaver@example.com"
    daemon.cli("workspace", "set", "acme", "--managers", "user:Leaver@example.com,user:stayer")
    notes = daemon.create(example_spec(sessions="isolated"), workspace="acme")
    signed_in = Api(daemon.port, provider.token(name))
    personal = new_token(daemon, "--user", name)
    made = signed_in.with_token(signed_in.post("/tokens", {"role": "manage"}).json["token"])
    made_in_turn = made.with_token(made.post("/tokens", {}).json["token"])
    theirs = [signed_in, personal, made, made_in_turn]
    stayer = notes.connect(provider.token("stayer"))
    stayer.text("echo", {"message": "hi"})

    def servers():
        return set(daemon.pids("hello-mcp"))

    def sessions():
        path = f"{daemon.env['BULKHEAD_STATE_DIR']}/state.db"
        with contextlib.closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as db:
            return len(db.execute("SELECT 1 FROM mcp_records WHERE name GLOB 'session/*'")
                       .fetchall())

    before = servers()
    with contextlib.ExitStack() as streams:
        for api in theirs:
            client = notes.connect(api.token)
            client.text("echo", {"message": "hi"})
            streams.enter_context(stream_of(client))
        streams.enter_context(cut_off(signed_in, "/events"))
        wait_for(lambda: sessions() == 5, "the sessions to be stored")
        wait_for(lambda: len(servers() - before) >= len(theirs), "a spare for one that they took")
        assert "user ls" in daemon.cli("user", "rm", "laever@example.com", check=False).stderr
        warned = daemon.cli("user", "rm", "--dry-run", name.title()).stderr
        assert warned.count("of acme goes too") == warned.count("warning") == 2
        daemon.cli("user", "rm", name)
    assert sessions() == 1
    wait_for(lambda: len(servers() - before) <= 1, "their processes to end, but for a spare")

    renamed = Api(daemon.port, provider.token("new@example.com", sub=f"id-of-{name}"))
    for _ in range(2):
        for api in [*theirs, renamed, Api(daemon.port, provider.token(name, sub="new"))]:
            api.get("/me", expect=401)
        assert daemon.api.get("/tokens").json["tokens"] == []
        assert daemon.api.get("/workspaces/acme").json["managers"] == ["user:stayer"]
        assert listed(daemon, "user", name)["status"] == "removed"
        daemon.api.post("/tokens", {"user": name}, expect=409)
        assert "echo" in stayer.tools()
        daemon.restart()

    daemon.cli("user", "add", name)
    assert signed_in.get("/me", expect=200).json["workspaces"] == []
    personal.get("/me", expect=401)


def test_user_rm_ends_what_a_person_has_under_another_name(site, provider):
    """An address that is not verified names nobody, so the subject is then the name."""
    name = "twofold@example.com"
    first = Api(site.port, provider.token(name, "staff"))
    second = Api(site.port, provider.token(name, "staff", email_verified=False))
    other = Api(site.port, provider.token("bystander@example.com", "staff"))
    tokens = [api.with_token(api.post("/me/tokens", {}, expect=201).json["token"])
              for api in (first, second, other)]

    site.cli("user", "rm", name)
    assert [api.get("/me").status for api in tokens] == [401, 401, 200]
    site.restart()
    assert [api.get("/me").status for api in tokens] == [401, 401, 200]
    assert listed(site, "user", f"id-of-{name}")["status"] == "removed"

    site.cli("user", "add", name)
    assert [api.get("/me").status for api in (first, second, *tokens)] == [200, 200, 401, 401, 200]


def test_a_person_has_64_tokens_wherever_they_are(site, provider):
    """Each can have a hub, for which no workspace pays."""
    api = Api(site.port, provider.token("hoarder@example.com", "leads"))
    order = {"workspace_id": "acme", "user": "hoarder@example.com"}
    for _ in range(32):
        api.post("/me/tokens", {}, expect=201)
        last = api.post("/tokens", order, expect=201).json
    for path, body in (("/me/tokens", {}), ("/tokens", order)):
        assert "has 64 tokens" in api.post(path, body, expect=429).text
    api.post("/tokens", {"workspace_id": "acme"}, expect=201)
    api.delete(f"/me/tokens/{last['id']}", expect=200)
    api.post("/me/tokens", {}, expect=201)
