"""Which host answers a request, and what a caller gets while one of them cannot."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import example_spec, shell_spec, wait_for
from harness.apis import set_secret
from harness.fleet import Fleet
from helpers import make_token, refusal, sh, steady, with_volume

PERSON = "dev@example.com"


@pytest.fixture(scope="module")
def fleet():
    """Workspace wa has the instance ia, on host a; and so on. The person is in each."""
    fleet = Fleet(SHUTDOWN_TIMEOUT="60s")  # for which a call can hold up a move
    try:
        fleet.ignore_silence().start().hold_by_hand()
        for name in "abc":
            fleet.a.create(id=f"i{name}", workspace=f"w{name}")
            fleet.a.api.put(f"/workspaces/w{name}", {"members": [f"user:{PERSON}"]}, expect=200)
        assert [fleet.owner(f"w{name}") for name in "abc"] == fleet.hosts
        yield fleet
    finally:
        fleet.close()


@contextlib.contextmanager
def apart(member, other):
    member.machine.cut_off(other.machine)
    try:
        yield
    finally:
        member.machine.cut_off()


@contextlib.contextmanager
def call_under_way(member, instance_id):
    """For the whole block, to a with_volume() instance of that host."""
    script = "touch /data/busy; while [ -e /data/busy ]; do sleep 0.1; done"
    with ThreadPoolExecutor() as pool:
        call = pool.submit(sh, member.connect(instance_id), script)
        [flag] = wait_for(lambda: list(member.state.glob("volumes/*/data/busy")), "the call")
        try:
            yield
        finally:
            flag.unlink()
    call.result()


def token_for(fleet, **body):
    return fleet.a.api.post("/tokens", body, expect=201).json


def test_a_persons_token_for_one_workspace_makes_none_that_is_wider(fleet):
    narrow = token_for(fleet, user=PERSON, workspace_id="wb")["token"]
    for member in fleet.hosts:
        made = member.api.with_token(narrow).post("/me/tokens", {}, expect=201).json["token"]
        assert refusal(member, "ib", made) is None
        assert refusal(member, "ic", made).status == 404


@pytest.mark.parametrize("by", ["name", "token"])
def test_a_token_is_revoked_by_its_name_or_secret_through_any_host(fleet, by):
    token = token_for(fleet, workspace_id="wb", name=f"by-{by}")
    assert refusal(fleet.b, "ib", token["token"]) is None
    fleet.a.api.delete(f"/tokens/{token[by]}", expect=200)
    assert [refusal(member, "ib", token["token"]).status for member in fleet.hosts] == [401] * 3


def test_revoking_a_token_that_is_named_after_another_leaves_that_one_alone(fleet):
    other = make_token(fleet.a, "wc")
    api = fleet.a.api.with_token(make_token(fleet.a, "wa", "manage")["token"])
    own = api.post("/tokens", {"name": f"x,{other['id']}"}, expect=201).json
    api.delete(f"/tokens/{own['name']}", expect=200)
    assert refusal(fleet.a, "ia", own["token"]).status == 401
    assert [refusal(member, "ic", other["token"]) for member in fleet.hosts] == [None] * 3


def test_a_stray_member_of_the_body_does_not_choose_the_host(fleet):
    api = fleet.a.api.with_token(make_token(fleet.a, "wb", "manage")["token"])
    body = {"instance_id": "stray", "name": "stray", "json_spec": example_spec(), "user": "x"}
    api.post("/instances", body, expect=201)
    assert fleet.b.api.delete("/instances/stray").status == 200

    fleet.a.api.put("/workspaces/wb", {"instances": 1}, expect=200)
    body = {"service_name": "stray", "image": "No image", "workspace_id": "wb", "instance_id": "ia"}
    reply = fleet.a.api.post("/containers", body)
    fleet.a.api.put("/workspaces/wb", {"instances": None}, expect=200)
    assert "workspace limit reached" in reply.text


def test_a_token_for_some_instances_learns_of_no_other_id(fleet):
    token = token_for(fleet, workspace_id="wa", role="manage", instances=["ia"])["token"]
    body = {"name": "ia", "json_spec": example_spec()}
    for name, status in (("ic", 404), ("nowhere", 404), ("ia", 200)):
        fleet.a.api.with_token(token).put(f"/instances/{name}?dry_run=1", body, expect=status)


def test_a_tenant_does_not_notice_the_hosts_of_others(fleet):
    other = make_token(fleet.a, "wc")
    api = fleet.a.api.with_token(make_token(fleet.a, "wa", "manage")["token"])
    outsider = fleet.a.api.with_token(token_for(fleet, user="guest@example.com")["token"])
    insider = fleet.a.api.with_token(token_for(fleet, user=PERSON)["token"])
    with apart(fleet.a, fleet.c):
        api.get("/workspaces/wc", expect=404)
        api.get(f"/tokens/{other['id']}", expect=404)
        api.post("/tokens", {"workspace_id": "wc"}, expect=404)
        assert "unreachable_hosts" not in outsider.get("/me", expect=200).json
        assert insider.get("/me", expect=200).json["unreachable_hosts"] == ["c"]


def test_one_hosts_refusal_is_not_the_answer_of_all(fleet):
    with apart(fleet.c, fleet.database):
        api = fleet.a.api.with_token(token_for(fleet, user=PERSON)["token"])
        me = api.get("/me", expect=200).json
        assert me["unreachable_hosts"] == ["c"] and me["total"] == 2
    wait_for(lambda: api.get("/me", expect=200).json["total"] == 3, "c to hear of the token")
    fleet.a.api.get("/secrets?workspace_id=" + "w" * 999, expect=400)


def test_an_export_is_whole_or_fails(fleet):
    with apart(fleet.a, fleet.c):
        result = fleet.a.cli("export", check=False)
        assert result.returncode == 1 and not result.stdout and "host c" in result.stderr
        result = fleet.a.cli("export", "--workspace", "wb")
        assert '"ib"' in result.stdout and not result.stderr
    assert len(json.loads(fleet.a.cli("export").stdout)["workspaces"]) == 3


def test_a_workspace_between_two_hosts_is_not_left_out_silently(fleet):
    fleet.a.create(with_volume(), "slow", "wb")
    with call_under_way(fleet.b, "slow"):
        fleet.a.api.put("/fleet/moves/wb", {"cell": "c3"}, expect=200)
        wait_for(lambda: "wb is moving" in fleet.a.api.get("/export/instances").text, "a refusal")
        assert fleet.a.api.get("/instances", expect=200).json["moving_workspaces"] == ["wb"]
        assert "workspace wb is moving" in fleet.a.cli("ps").stderr
    fleet.settle().put("wb", fleet.b)
    wait_for(lambda: "moving_workspaces" not in fleet.a.api.get("/instances", expect=200).json,
             "a to hear that the move is over")
    wait_for(lambda: '"slow"' in fleet.a.api.get("/export/instances").text, "the export")
    fleet.a.api.delete("/instances/slow", expect=200)


def test_a_stream_takes_in_a_host_that_comes_back(fleet):
    with contextlib.ExitStack() as stack:
        with apart(fleet.a, fleet.c):
            stream = stack.enter_context(fleet.a.api.open("GET", "/events"))
        with steady(lambda: fleet.c.api.post("/instances/ic/restart", expect=200)):
            wait_for(lambda: b'"ic"' in stream.readline(), "an event of host c")


def test_the_log_of_a_start_that_failed_is_found_through_any_host(fleet):
    spec = {"type": "command", "command": "sh", "args": ["-c", "echo last words >&2; exit 1"]}
    assert fleet.a.post_instance(spec, "brief", "wb", None).status >= 400
    for member in fleet.hosts:
        assert "last words" in member.api.get("/instances/brief/logs?workspace_id=wb").text


def test_a_pull_for_a_workspace_has_its_login(fleet):
    set_secret(fleet.a, "wb", "DOCKER_AUTH_CONFIG", "not a configuration")
    body = {"reference": "localhost:1/none", "workspace_id": "wb"}
    replies = {member.api.post("/images/pull", body).text for member in fleet.hosts}
    assert len(replies) == 1 and "DOCKER_AUTH_CONFIG" in replies.pop()
    fleet.a.api.delete("/workspaces/wb/secrets/DOCKER_AUTH_CONFIG", expect=200)


def test_one_who_has_left_a_team_takes_their_secret_back_through_any_host(fleet):
    name = "leaver@example.com"
    fleet.a.api.put("/workspaces/wb", {"members": [f"user:{PERSON}", f"user:{name}"]}, expect=200)
    spec = shell_spec(environment={"KEY": "${user_secret:KEY}"}, user_secrets={"KEY": {}})
    fleet.a.create(spec, "own", "wb")
    api = fleet.a.api.with_token(token_for(fleet, user=name)["token"])
    api.put("/me/secrets/own/KEY", {"value": "sesame-1234"}, expect=200)
    fleet.a.api.put("/workspaces/wb", {"members": [f"user:{PERSON}"]}, expect=200)
    api.put("/me/secrets/own/KEY", {"value": "sesame-5678"}, expect=404)
    api.delete("/me/secrets/own/KEY", expect=200)
    fleet.a.api.delete("/instances/own", expect=200)


def test_the_api_describes_the_fleets_routes(fleet):
    document = fleet.a.api.get("/openapi.json", expect=200).json
    schemas = document["components"]["schemas"]
    assert "2XX" not in json.dumps(document["paths"])
    assert set(re.findall(r"#/components/schemas/(\w+)", json.dumps(document))) == set(schemas)
    assert "unreachable_hosts" in schemas["Instances"]["properties"]
    status = fleet.status()
    for key, shape in (("hosts", "Host"), ("cells", "Cell"), ("workspaces", "Placement")):
        for row in status[key]:
            assert set(schemas[shape]["required"]) <= set(row) <= set(schemas[shape]["properties"])


def test_a_session_of_no_host_is_not_found(fleet):
    for name in ("", "nobody", "n" * 300):
        fleet.a.api.post("/mcp", {"jsonrpc": "2.0", "id": 1, "method": "ping"}, expect=404,
                         headers={"Mcp-Session-Id": f"x@{name}"})
