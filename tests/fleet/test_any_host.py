"""Any host serves any request."""

import json
import os
from http.cookies import SimpleCookie
from urllib.parse import parse_qs, urlsplit

import pytest

from harness import McpClient, example_spec, shell_spec, wait_for
from harness.agentarea import Redis, new_id
from harness.apis import set_secret
from harness.fleet import OWN_ADDRESS, Fleet
from harness.provider import Provider
from helpers import echo, make_token, refusal, servers, sh
from test_dataplane import BASE_IMAGE

TEAM = {"members": ["user:dev@example.com"], "managers": ["group:leads"]}


@pytest.fixture(scope="module")
def redis():
    redis = Redis("--bind", "0.0.0.0", "--protected-mode", "no").start()
    yield redis
    redis.kill()


@pytest.fixture(scope="module")
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def fleet(redis, provider):
    """Workspace wa has the instance ia, named "Server A", on host a; and so on."""
    fleet = Fleet(REDIS_URL=f"redis://{OWN_ADDRESS}:{redis.port}",
                  BULKHEAD_OIDC_CLIENT_ID="console", **provider.settings)
    try:
        for member in fleet.hosts:
            member.machine.relay(provider.server.server_port)
        fleet.ignore_silence().start().hold_by_hand()
        for member in fleet.hosts:
            name = member.name
            fleet.a.create(id=f"i{name}", workspace=f"w{name}", name=f"Server {name.upper()}")
            fleet.a.api.put(f"/workspaces/w{name}", TEAM, expect=200)
        yield fleet
    finally:
        fleet.close()


def ids(member, token=None):
    api = member.api.with_token(token) if token else member.api
    listed = api.get("/instances", expect=200).json
    assert listed["total"] == len(listed["instances"])
    return {row["instance_id"] for row in listed["instances"]}


def test_new_workspaces_go_to_the_cells_with_the_most_room(fleet):
    assert [fleet.owner(f"w{name}").name for name in "abc"] == ["a", "b", "c"]


def test_a_session_goes_on_through_every_host(fleet):
    token = make_token(fleet.a, "wb")["token"]
    session = fleet.a.connect("ib", token)
    for member in (*fleet.hosts, fleet.a):
        session.api = member.api.with_token(token)
        echo(session)
        echo(member.connect("server-b", token))
        assert refusal(member, "ic", token).status == 404
    assert servers(fleet.b) == 1


def test_an_instance_is_managed_through_a_host_that_does_not_have_it(fleet):
    token = make_token(fleet.c, "wb", "manage")["token"]
    api = fleet.a.api.with_token(token)
    set_secret(fleet.c, "wb", "KEY", "sesame-1234")
    spec = shell_spec(environment={"KEY": "${secret:KEY}"})
    api.post("/instances", {"instance_id": "sh", "name": "A shell", "json_spec": spec}, expect=201)
    assert sh(fleet.c.connect("sh", token), "echo $KEY") == "sesame-1234\n"
    assert api.get("/instances/a-shell", expect=200).json["workspace_id"] == "wb"
    api.get("/instances/ic", expect=404)
    api.put("/workspaces/wc/secrets/KEY", {"value": "other"}, expect=404)

    data = os.urandom(3 << 20)
    assert fleet.a.cli("exec", "sh", "--", "cat", input=data, text=False).stdout == data
    assert fleet.c.cli("exec", "sh", "--", "sh", "-c", "exit 7", check=False).returncode == 7
    fleet.a.cli("restart", "sh")
    api.delete("/instances/sh", expect=200)
    assert [refusal(member, "sh").status for member in fleet.hosts] == [404] * 3
    assert "sesame" not in fleet.database.dump()


def test_an_id_is_taken_once_in_the_whole_fleet(fleet):
    token = make_token(fleet.a, "wa", "manage")["token"]
    body = {"instance_id": "ib", "name": "Another", "json_spec": example_spec()}
    assert "ib" in fleet.a.api.with_token(token).post("/instances", body, expect=409).text
    assert fleet.a.api.get("/instances/ib", expect=200).json["workspace_id"] == "wb"
    echo(fleet.a.connect("ib"))


def test_listings_cover_the_fleet(fleet):
    for member in fleet.hosts:
        assert ids(member) >= {"ia", "ib", "ic"}
        assert ids(member, make_token(member, "wc", "manage")["token"]) == {"ic"}
    for command in (["workspace", "ls"], ["df"], ["export"], ["token", "ls"],
                    ["fleet", "ls", "-a"]):
        assert "wc" in fleet.a.cli(*command).stdout, command
    status = fleet.b.api.get("/monitoring/status", expect=200).json
    assert status["total_instances"] == len(ids(fleet.b))


def test_a_listing_names_the_host_that_did_not_answer(fleet):
    fleet.a.machine.cut_off(fleet.c.machine)
    try:
        listed = fleet.a.api.get("/instances", expect=200).json
        assert listed["unreachable_hosts"] == ["c"]
        assert {"ia", "ib", "ic"} - {row["instance_id"] for row in listed["instances"]} == {"ic"}
        assert "host c did not answer" in fleet.a.cli("ps").stderr
    finally:
        fleet.a.machine.cut_off()
    assert "unreachable_hosts" not in fleet.a.api.get("/instances", expect=200).json


def test_a_revoked_token_is_refused_everywhere_by_the_time_that_the_command_returns(fleet):
    for made_on, revoked_on in zip(fleet.hosts, (fleet.b, fleet.c, fleet.a)):
        for body in ({"workspace_id": "wb"}, {"user": "dev@example.com"}):
            token = made_on.api.post("/tokens", body, expect=201).json
            assert [refusal(member, "ib", token["token"]) for member in fleet.hosts] == [None] * 3
            revoked_on.cli("token", "revoke", token["id"])
            for member in fleet.hosts:
                member.api.with_token(token["token"]).get("/me", expect=401)


def test_a_revocation_reaches_a_host_that_has_no_database(fleet):
    token = fleet.a.api.post("/tokens", {"user": "dev@example.com"}, expect=201).json
    fleet.c.machine.cut_off(fleet.database.machine)
    try:
        assert refusal(fleet.c, "ic", token["token"]) is None
        fleet.a.cli("token", "revoke", token["id"])
        assert refusal(fleet.c, "ic", token["token"]).status == 401
    finally:
        fleet.c.machine.cut_off()
    wait_for(lambda: fleet.c.api.get("/fleet").status == 200, "c to reach the database")


def test_one_url_has_members_on_several_hosts(fleet, provider):
    token = provider.token("dev@example.com")
    session = McpClient(fleet.a.api.with_token(token), "/mcp")
    for member in fleet.hosts:
        session.api = member.api.with_token(token)
        tools = [name for name in session.tools() if name.endswith("echo")]
        assert len(tools) == 3
        for tool in tools:
            assert "hello" in session.text(tool, {"message": "hello"})
        me = session.api.get("/me", expect=200).json
        assert {server["instance_id"] for server in me["servers"]} == {"ia", "ib", "ic"}
    stranger = McpClient(fleet.b.api.with_token(provider.token("guest@example.com")), "/mcp")
    assert stranger.tools() == []


def test_a_sign_in_to_the_console_goes_on_through_every_host(fleet):
    cookies = SimpleCookie()

    def ask(member, step, expect=200):
        headers = {"Origin": member.url, "X-Bulkhead-Console": "1",
                   "Cookie": "; ".join(f"{name}={one.value}" for name, one in cookies.items())}
        reply = member.api.with_token(None).post(f"/console/session/{step}", headers=headers,
                                                 expect=expect)
        for line in reply.headers.get_all("Set-Cookie", []):
            cookies.load(line)
        return reply

    state = parse_qs(urlsplit(ask(fleet.a, "begin").json["url"]).query)["state"][0]
    ask(fleet.b, f"code?code=dev@example.com&state={state}")
    for member in fleet.hosts:
        ask(member, "refresh")
    cookies["bulkhead-refresh"] = cookies["bulkhead-refresh"].value.replace("dev", "ops")
    ask(fleet.c, "refresh", expect=403)


def test_a_manager_by_group_sees_their_workspaces_on_every_host(fleet, provider):
    token = provider.token("lead@example.com", "leads")
    assert ids(fleet.a, token) == {"ia", "ib", "ic"}
    fleet.a.api.with_token(token).post("/instances/ic/restart", expect=200)
    fleet.a.api.with_token(provider.token("dev@example.com")).get("/instances/ic", expect=403)


def test_removing_a_person_holds_on_every_host(fleet, provider):
    name, signed_in = "leaver@example.com", provider.token("leaver@example.com")
    fleet.a.api.put("/workspaces/wc", {"members": [*TEAM["members"], f"user:{name}"]}, expect=200)
    token = fleet.b.api.post("/tokens", {"user": name}, expect=201).json["token"]
    assert [refusal(fleet.b, "ic", secret) for secret in (token, signed_in)] == [None, None]

    fleet.a.cli("user", "rm", name)
    for member in fleet.hosts:
        assert [refusal(member, "ic", secret).status for secret in (token, signed_in)] == [401, 401]
    assert fleet.b.api.get("/workspaces/wc", expect=200).json["members"] == TEAM["members"]
    fleet.c.cli("user", "add", name)
    fleet.b.api.with_token(signed_in).get("/me", expect=200)


def test_the_audit_log_is_one_and_in_order(fleet):
    def lines(query=""):
        text = fleet.b.api.get(f"/audit?tool=add{query}", expect=200).text
        return [json.loads(line)["instance"] for line in text.splitlines()]

    # A record has the time when its host's manager heard of the call, which may be after the next.
    for count, name in enumerate("abcabc", 1):
        fleet.a.connect(f"i{name}").text("add", {"a": 1, "b": 2})
        wait_for(lambda: len(lines()) == count, "the call's record")
    assert lines() == ["ia", "ib", "ic"] * 2
    assert lines("&tail=2") == ["ib", "ic"]
    assert lines("&workspace=wc") == ["ic"] * 2
    fleet.b.api.get("/audit?since=never", expect=400)


def test_events_of_every_host_come_on_one_stream(fleet):
    with fleet.a.api.open("GET", "/events") as stream:
        for name in ("ib", "ic"):
            fleet.a.api.post(f"/instances/{name}/restart", expect=200)
            while name.encode() not in stream.readline():
                pass


def test_traefik_is_sent_to_each_owner(fleet):
    config = fleet.a.api.get("/traefik/config", expect=200).json["http"]
    for member in fleet.hosts:
        service = config["services"][config["routers"][f"mcp-i{member.name}"]["service"]]
        assert service["loadBalancer"]["servers"] == [{"url": member.url}]


def test_one_created_event_makes_one_instance(fleet, redis):
    connection = redis.connect()
    wait_for(lambda: connection.command("PUBSUB", "NUMSUB", "MCPServerInstanceCreated")[1] == 3)
    events = redis.subscribe()
    made = {new_id(): workspace for workspace in ("wb", "from-an-event", None)}
    before = sum(map(servers, fleet.hosts))
    for instance_id, workspace in made.items():
        named = {"workspace_id": workspace} if workspace else {}
        redis.created(instance_id, example_spec(), **named)
        assert events.until(instance_id, "running") == ["validating", "starting", "running"]
        wait_for(lambda: not any(refusal(member, instance_id) for member in fleet.hosts))
    assert sum(map(servers, fleet.hosts)) == before + 3

    for instance_id in made:
        redis.deleted(instance_id)
        assert "error" not in events.until(instance_id, "stopped")
    wait_for(lambda: not set(made) & ids(fleet.a), "the deletions")


def test_an_instance_is_not_adopted_by_a_workspace_of_another_host(fleet, redis):
    name, events = new_id(), redis.subscribe()
    redis.created(name, example_spec())
    events.until(name, "running")
    # A listing has it as soon as its own host does. The others must hear of it from Postgres.
    wait_for(lambda: all(one.api.get(f"/instances/{name}").status == 200 for one in fleet.hosts),
             "every host to know it")
    assert name in ids(fleet.a)
    solitary = fleet.a.api.get(f"/instances/{name}", expect=200).json["workspace_id"]
    member = fleet.owner(solitary)
    other = fleet.others(member)[0].name

    redis.created(name, example_spec(), workspace_id=f"w{other}")
    member.process.wait_output("stays isolated alone")
    body = {"name": "x", "json_spec": example_spec(), "workspace_id": f"w{other}"}
    assert "another host" in fleet.a.api.put(f"/instances/{name}", body, expect=409).text
    member.api.post(f"/instances/i{other}/restart", expect=200)
    assert member.api.get(f"/workspaces/w{other}", expect=200).json["instance_count"] == 1

    fleet.a.api.put(f"/instances/{name}", {**body, "workspace_id": f"w{member.name}"}, expect=201)
    fleet.a.api.delete(f"/instances/{name}", expect=200)


def test_the_data_plane_works_through_any_host(fleet):
    base, name = "/dataplane/v1/instances", new_id()
    workload = {"instance_id": name, "image": BASE_IMAGE, "port": 8080,
                "command": [example_spec()["command"]]}
    for _ in range(2):
        fleet.a.api.post(base, workload, expect=201)
        wait_for(lambda: fleet.b.api.get(f"{base}/{name}").json["status"] == "running")
        for member in fleet.hosts:
            echo(McpClient(member.api, f"{base}/{name}/proxy/mcp"))
            assert [row["id"] for row in member.api.get(base).json["instances"]] == [name]
        fleet.c.api.delete(f"{base}/{name}", expect=204)
        fleet.a.api.get(f"{base}/{name}", expect=404)


def test_a_client_cannot_speak_as_a_host(fleet):
    claim = {"Bulkhead-Caller": "admin=1&id=admin&name=x&user=&groups=&expires=0&origin=&base="}
    token = make_token(fleet.a, "wa", "manage")["token"]
    fleet.a.api.with_token(None).get("/instances", headers=claim, expect=401)
    fleet.a.api.with_token(token).get("/instances/ib", headers=claim, expect=404)
    fleet.a.api.get("/fleet/between/files/wa", headers=claim, expect=403)
    fleet.a.api.with_token(token).get("/instances/ia", headers=claim, expect=200)


def test_only_the_admin_sees_and_changes_the_fleet(fleet):
    manager = fleet.b.api.with_token(make_token(fleet.a, "wa", "manage")["token"])
    for method, path, body in (("GET", "/fleet", None), ("PUT", "/fleet/moves/wa", {"cell": "c2"}),
                               ("GET", "/fleet/cells/c1", None), ("PUT", "/fleet/cells/c1", {}),
                               ("POST", "/workspaces/wa/recover", None)):
        assert "the admin token" in manager.request(method, path, body, expect=403).text
    manager.get("/instances/ia", expect=200)
