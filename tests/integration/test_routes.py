"""Every route, as /openapi.json lists it: who may use it, and whether it answers as described."""

import json
import re
from pathlib import Path

import jsonschema
import pytest

from harness import Api, McpClient, example_spec
from harness.provider import Provider

OPENAPI_SCHEMA = Path("/usr/share/openapi-specification/schemas/v3.0/schema.json")

# Written out, so that a new or a loosened route cannot pass without a line here.
ACCESS = {
    "public": "GET /health, GET /healthz",
    "call": """
        GET /mcp, POST /mcp, DELETE /mcp,
        GET /mcp/{slug}/{path}, POST /mcp/{slug}/{path}, DELETE /mcp/{slug}/{path},
        GET /.well-known/oauth-protected-resource/mcp/{slug}/{path}, GET /me, GET /me/tokens,
        POST /me/tokens, DELETE /me/tokens/{token_id},
        PUT /me/secrets/{instance}/{name}, DELETE /me/secrets/{instance}/{name},
        POST /me/accounts/{instance}, PUT /me/accounts/{instance}""",
    "manage": """
        GET /openapi.json, GET /metrics, GET /events, GET /audit, GET /instances, POST /instances,
        POST /instances/validate, GET /instances/health, GET /instances/{id}, PUT /instances/{id},
        DELETE /instances/{id}, POST /instances/{id}/restart, POST /instances/{id}/update,
        POST /instances/{id}/check, GET /instances/{id}/history, POST /instances/{id}/rollback,
        POST /instances/{id}/stop, POST /instances/{id}/start,
        GET /instances/{id}/logs, POST /instances/{id}/exec, POST /instances/{id}/attach,
        GET /instances/{id}/pins, POST /instances/{id}/approve, GET /instances/{id}/health,
        POST /instances/{id}/health, GET /instances/{id}/health/detailed, GET /containers,
        POST /containers, POST /containers/validate, GET /containers/health,
        GET /containers/{service}, DELETE /containers/{service}, GET /containers/{service}/health,
        POST /containers/{service}/health, GET /containers/{service}/health/detailed,
        GET /monitoring/status, GET /monitoring/health-summary, GET /workspaces,
        GET /storage, GET /volumes, DELETE /workspaces/{workspace}/volumes/{name},
        POST /instances/{id}/cp,
        GET /workspaces/{workspace}, GET /secrets, PUT /workspaces/{workspace}/secrets/{name},
        DELETE /workspaces/{workspace}/secrets/{name}, GET /tokens, POST /tokens,
        GET /caller, GET /export/instances, GET /export/workspaces,
        POST /workspaces/{workspace}/check,
        GET /tokens/{token_id}, DELETE /tokens/{token_id}""",
    "admin": """
        GET /traefik/config, PUT /workspaces/{workspace}, DELETE /workspaces/{workspace},
        GET /users, PUT /users/{name}, DELETE /users/{name},
        POST /workspaces/{workspace}/backup, POST /workspaces/{workspace}/restore,
        GET /images, DELETE /images, POST /images/pull, POST /images/import, POST /images/prune,
        GET /dataplane/v1/reservation, GET /dataplane/v1/usage, GET /dataplane/v1/instances,
        POST /dataplane/v1/instances, GET /dataplane/v1/instances/{id},
        DELETE /dataplane/v1/instances/{id}, GET /dataplane/v1/instances/{id}/health,
        GET /dataplane/v1/instances/{id}/proxy/{path},
        POST /dataplane/v1/instances/{id}/proxy/{path},
        DELETE /dataplane/v1/instances/{id}/proxy/{path}""",
}
ROUTES = {route.strip(): level for level, text in ACCESS.items() for route in text.split(",")}

DEFINITION = {"instance_id": "new", "name": "new", "workspace_id": "victim-ws",
              "json_spec": example_spec()}
BODIES = {
    "POST /instances": DEFINITION,
    "POST /instances/validate": DEFINITION,
    "POST /containers/validate": DEFINITION,
    "POST /containers": {"service_name": "new", "image": "-", "workspace_id": "victim-ws"},
    "POST /tokens": {"workspace_id": "victim-ws"},
    "PUT /instances/{id}": {"environment": {"A": "b"}},
    "PUT /workspaces/{workspace}/secrets/{name}": {"value": "v"},
    "POST /instances/{id}/exec": {"argv": ["true"]},
    "POST /instances/{id}/cp": {"direction": "out", "path": "/etc/passwd"},
}


class Site:
    """A workspace with one of everything, and the tokens that must not get at it."""

    def __init__(self, daemon):
        self.daemon = daemon
        self.document = daemon.api.get("/openapi.json", expect=200).json
        # With no spare process, whose start would show in a snapshot.
        self.victim = daemon.create(example_spec(sessions="shared"), "victim-id", "victim-ws")
        self.victim.mcp.text("echo", {"message": "for the audit log"})
        daemon.create(example_spec(sessions="shared"), "sibling", "victim-ws")
        daemon.create(example_spec(sessions="shared"), "stranger", "elsewhere")
        daemon.api.put("/workspaces/victim-ws",
                       {"members": ["group:staff"], "managers": ["user:owner"]}, expect=200)
        daemon.api.put("/workspaces/elsewhere", {"managers": ["user:lead"]}, expect=200)
        daemon.api.put("/workspaces/victim-ws/secrets/victim-key", {"value": "v"}, expect=200)
        self.values = {
            "id": "victim-id", "slug": "victim-id", "service": "victim-id", "path": "mcp",
            "workspace": "victim-ws", "name": "victim-key", "instance": "victim-id",
            "token_id": self.token("victim-ws", name="victim-token")["id"],
        }

    def token(self, workspace, **members):
        members["workspace_id"] = workspace
        return self.daemon.api.post("/tokens", members, expect=201).json

    def caller(self, workspace, **members):
        return self.daemon.api.with_token(self.token(workspace, **members)["token"])

    def send(self, api, route):
        """Returns the status and the text; an endless stream has no text."""
        method, path = route.split()
        body = BODIES.get(route, {} if method in ("POST", "PUT") else None)
        with api.open(method, path.format(**self.values), body) as reply:
            endless = "event-stream" in reply.headers.get("Content-Type", "")
            return reply.status, "" if endless else reply.read().decode()

    def snapshot(self):
        paths = ("/instances", "/workspaces", "/secrets", "/tokens")
        lists = [self.daemon.api.get(path, expect=200).json for path in paths]
        # Both follow a moment after an earlier request.
        for item in lists[0]["instances"] + lists[-1]["tokens"]:
            item.pop("mcp", None)
            item.pop("last_used_at", None)
        return lists


@pytest.fixture(scope="module")
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def site(make_module_daemon, provider):
    return Site(make_module_daemon(**provider.settings))


def operations(document):
    return {f"{method.upper()} {path}": operation
            for path, item in document["paths"].items() for method, operation in item.items()}


def test_the_document_is_valid_and_has_exactly_the_routes(site):
    jsonschema.Draft4Validator(json.loads(OPENAPI_SCHEMA.read_text())).validate(site.document)
    described = operations(site.document)
    assert {route: operation["x-access"] for route, operation in described.items()} == ROUTES
    assert len({operation["operationId"] for operation in described.values()}) == len(ROUTES)
    undescribed = [route for route in ROUTES if "2XX" in described[route]["responses"]]
    assert undescribed == []

    used = set(re.findall(r"#/components/schemas/(\w+)", json.dumps(site.document)))
    assert used == set(site.document["components"]["schemas"])
    for route, operation in described.items():
        declared = [p["name"] for p in operation.get("parameters", []) if p["in"] == "path"]
        assert declared == re.findall(r"{(\w+)}", route)


def test_no_token_and_a_wrong_one(site, provider):
    for token in (None, "bh_" + "0" * 48, provider.token("owner", "admins", exp=1)):
        statuses = {route: site.send(Api(site.daemon.port, token), route)[0] for route in ROUTES}
        assert statuses == {r: 200 if level == "public" or "/.well-known/" in r else 401
                            for r, level in ROUTES.items()}


def person(site, provider, kind, name, *groups):
    """Signed in, or with a token that has the groups of a sign-in, and asks for all it can get."""
    api = Api(site.daemon.port, provider.token(name, *groups))
    if kind == "signed in":
        return api
    return api.with_token(api.post("/me/tokens", {"role": "manage"}, expect=201).json["token"])


def joined(api):
    """The servers that the caller has at /mcp."""
    return {name.partition("__")[0] for name in McpClient(api, "/mcp").tools()}


KINDS = ["signed in", "personal token"]
OWN_TOKENS = [route for route in ROUTES if "/me/tokens" in route]
CALLS = [route for route in ROUTES if " /mcp/{slug}" in route]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("groups", [(), ("staff",)], ids=["in no team", "member"])
def test_a_person_who_manages_nothing_has_only_mcp(site, provider, kind, groups):
    api = person(site, provider, kind, "dev", *groups)
    before = site.snapshot()
    refused = [route for route, level in ROUTES.items() if level in ("manage", "admin")]
    assert {route: site.send(api, route)[0] for route in refused} == dict.fromkeys(refused, 403)
    assert site.send(api, "DELETE /me/tokens/{token_id}")[0] == (404 if kind == KINDS[0] else 403)
    assert site.snapshot() == before
    for route in CALLS:
        assert ("instance_not_found" in site.send(api, route)[1]) == (not groups)
    assert joined(api) == ({"victim-id", "sibling"} if groups else set())


@pytest.mark.parametrize("kind", KINDS)
def test_a_member_who_manages_elsewhere_manages_nothing_here(site, provider, kind):
    api = person(site, provider, kind, "lead", "staff")
    assert_finds_only(site, api, "stranger",
                      [route for route, level in ROUTES.items() if level != "call"])
    assert "echo" in site.victim.connect(api.token).tools()


def test_a_call_token_has_only_mcp(site):
    api = site.caller("victim-ws")
    before = site.snapshot()
    refused = [route for route, level in ROUTES.items() if level in ("manage", "admin")]
    assert {route: site.send(api, route)[0] for route in refused} == dict.fromkeys(refused, 403)
    assert site.snapshot() == before
    assert "echo" in site.victim.connect(api.token).tools()


@pytest.mark.parametrize("workspace, members, own", [
    ("elsewhere", {}, "stranger"),
    ("victim-ws", {"instances": ["sibling"]}, "sibling"),
], ids=["another workspace's token", "an instance token"])
def test_a_token_finds_nothing_outside_its_scope(site, workspace, members, own):
    api = site.caller(workspace, role="manage", **members)
    assert_finds_only(site, api, own, [route for route in ROUTES if "/.well-known/" not in route
                                       and not route.endswith(" /mcp")])
    assert joined(api) == {own}


def assert_finds_only(site, api, own, routes):
    before = site.snapshot()
    wrong = {}
    for route in routes:
        status, text = site.send(api, route)
        if ROUTES[route] == "admin" or route in OWN_TOKENS or re.search("/me/.*{inst", route):
            right = status == 403
        elif "{" in route or route in BODIES:
            right = status == 404
        else:
            right = status == 200 and not re.search("victim-(id|key|token)", text)
        if not right:
            wrong[route] = status, text[:200]
    assert wrong == {}
    assert site.snapshot() == before
    assert [i["id"] for i in api.get("/instances", expect=200).json["instances"]] == [own]


def as_json_schema(value):
    """OpenAPI 3.0 has "nullable" where JSON Schema has a list of types."""
    if isinstance(value, dict) and value.get("nullable"):
        value = {**value, "type": [value["type"], "null"]}
    return {k: as_json_schema(v) for k, v in value.items()} if isinstance(value, dict) else value


@pytest.mark.parametrize("kind", ["token", "signed in"])
def test_the_owner_is_let_in_and_answered_as_described(make_daemon, provider, kind):
    """The control for the refusals above."""
    daemon = make_daemon(**provider.settings)
    site = Site(daemon)
    signed_in = Api(daemon.port, provider.token("owner"))
    owner, admin = signed_in, Api(daemon.port, provider.token("operator", "admins"))
    if kind == "token":
        owner, admin = site.caller("victim-ws", role="manage"), daemon.api
    components = as_json_schema(site.document["components"])
    described = operations(site.document)
    # These need more than a plain request; here they only have to get past the door.
    special = re.compile(r"/mcp\b|/exec|/attach|/approve|POST /containers$|/images/(pull|import)|"
                         r"/cp$|/volumes/|/backup|/restore|DELETE /images|/dataplane/|"
                         r"/me/secrets|/me/accounts")

    for route in sorted(ROUTES, key=lambda r: (r.startswith("DELETE"), "/works" in r, -len(r))):
        if daemon.api.get("/instances/victim-id").status == 404:
            daemon.create(id="victim-id", workspace="victim-ws")
        if route.endswith("/rollback"):
            daemon.api.put("/instances/victim-id", {"environment": {"A": "1"}}, expect=200)
        if route.startswith("DELETE") and "{token_id}" in route:
            token = signed_in.post("/tokens", {"workspace_id": "victim-ws", "user": "owner"})
            site.values["token_id"] = token.json["id"]
        api = admin if ROUTES[route] == "admin" else signed_in if "/me/" in route else owner
        status, text = site.send(api, route)
        if special.search(route):
            assert status not in (401, 403) and "instance_not_found" not in text, (route, text)
            continue
        assert str(status) in described[route]["responses"], (route, status, text)
        content = described[route]["responses"][str(status)]["content"]
        if "application/json" in content:
            schema = {**content["application/json"]["schema"], "components": components}
            jsonschema.Draft4Validator(schema).validate(json.loads(text))
