"""Standing in for AgentArea's manager: the whole path through Traefik, and its HTTP routes."""

import re
import sys

import pytest

from harness import Api, Process, example_spec, free_port, images, oci, require_tool, run, wait_for
from harness import FIXTURES, Instance, McpClient, shell_spec
from harness.agentarea import SCHEMA, Redis, cloud_event, faststream_binary, faststream_json
from harness.agentarea import listens, network_namespaces, new_id, wait_state


def http_server_spec(daemon):
    """An image that serves MCP on a port. It borrows its Python from the host."""
    layer = oci.Layer(
        oci.file("server.py", (FIXTURES / "pliable_server.py").read_bytes()),
        oci.symlink("lib", "usr/lib"), oci.symlink("lib64", "usr/lib64"),
    )
    reference = images.load(daemon, oci.Image(layer, Cmd=[sys.executable, "/server.py", "8001"]))
    return images.image_spec(reference, port=8001, mounts=[{"source": "/usr", "target": "/usr"}])


@pytest.fixture(scope="module")
def site(make_module_daemon, postgres_cluster):
    """The daemon as an AgentArea operator runs it, with Redis and Traefik as attributes."""
    postgres_cluster.start().sql(SCHEMA)
    redis, port = Redis().start(), free_port()
    daemon = make_module_daemon(
        REDIS_URL=redis.url, DATABASE_URL=postgres_cluster.url, BULKHEAD_AUTH="none",
        BULKHEAD_HOST_MOUNTS="/usr", WARM_POOL_SIZE=0,
    )
    daemon.redis, daemon.gateway = redis, Api(port)
    daemon.specs = {"command": example_spec(), "docker": http_server_spec(daemon)}
    with Process([
        require_tool("traefik"), f"--entryPoints.mcp.address=127.0.0.1:{port}",
        "--global.checkNewVersion=false", "--global.sendAnonymousUsage=false",
        f"--providers.http.endpoint={daemon.url}/traefik/config",
        "--providers.http.pollInterval=1s",
    ], scoped=False) as traefik:
        traefik.wait_until(
            lambda: listens(port) and "instance_not_found" in daemon.gateway.get("/mcp/none").text,
            "Traefik to read its routes",
        )
        yield daemon
        assert "ERR" not in traefik.stdout() + traefik.stderr()
    redis.kill()


@pytest.mark.parametrize("kind, tool", [("command", "echo"), ("docker", "control")])
def test_from_created_to_a_call_through_traefik_to_deleted(site, postgres, kind, tool):
    processes, networks = set(site.pids()), network_namespaces(site)
    envelopes = {new_id(): e for e in (faststream_json, cloud_event, faststream_binary)}
    events, urls = site.redis.subscribe(), []
    for instance_id, envelope in envelopes.items():
        postgres.put_instance(instance_id, site.specs[kind], "ws-42", "created")
        site.redis.created(instance_id, site.specs[kind], envelope)
        assert events.until(instance_id, "running") == ["validating", "starting", "running"]
        assert wait_state(site, instance_id, "running")["labels"]["workspace_id"] == "ws-42"
        urls.append(f"http://127.0.0.1:{site.gateway.port}{events.seen[-1]['url']}/mcp")
    assert network_namespaces(site) > networks

    client = [require_tool("node"), FIXTURES / "call_tool.mjs"]
    said = run([*client, tool, '{"message": "hi!"}', *urls]).stdout.splitlines()
    assert ["hi!" in line for line in said] == [True] * len(envelopes)

    for instance_id, envelope in envelopes.items():
        site.redis.deleted(instance_id, envelope)
        wait_state(site, instance_id, None)
        assert site.gateway.get(f"/mcp/{instance_id}/mcp").status == 404
    wait_for(lambda: set(site.pids()) <= processes, "the sandbox to go")
    wait_for(lambda: network_namespaces(site) <= networks, "the network to go")


def test_traefik_passes_on_nothing_but_mcp(site):
    instance = site.create(name="Team Notes")
    routers = site.api.get("/traefik/config").json["http"]["routers"]
    assert f"`/mcp/{instance.id}/`" in routers[f"mcp-{instance.id}"]["rule"]
    for path in ("/instances", "/mcp/../instances", "/mcp/%2e%2e/instances", "/mcp/..%2finstances"):
        assert site.gateway.get(path).status in (400, 404)
    assert "echo" in McpClient(site.gateway, "/mcp/team-notes/mcp").tools()
    elsewhere = site.gateway.get("/mcp/none", headers={"Host": "agentarea-traefik:8080"})
    assert elsewhere.json["error"] == "instance_not_found"
    instance.delete()


def test_what_python_calls_in_the_order_that_it_does(site):
    api, instance_id = Api(site.port), new_id()
    body = {"instance_id": instance_id, "name": "Team Notes", "service_name": instance_id,
            "workspace_id": "ws-42", "json_spec": site.specs["docker"]}
    checked = api.post("/containers/validate", {**body, "dry_run": True}, expect=200).json
    assert checked["valid"] and checked["image_exists"]
    api.get(f"/instances/{instance_id}/health", expect=404)

    created = api.post("/instances", body, expect=201).json
    api.post("/instances", body, expect=409)
    health = api.get(f"/instances/{instance_id}/health", expect=200).json
    assert health["healthy"] and health["http_reachable"] and health["status"] == "running"
    assert health["details"]["direct_http_endpoint"] == created["internal_url"]
    assert created["internal_url"] == f"{site.url}/mcp/{instance_id}"
    assert health["details"]["container_port"] == 8001

    checks = {c["service_name"]: c for c in api.get("/containers/health").json["health_checks"]}
    assert (checks["Team Notes"]["container_status"], checks["Team Notes"]["healthy"]) == (
        "running", True)
    assert api.get("/containers/health?service=Team%20Notes").json["slug"] == "team-notes"
    api.get("/containers/health?service=nobody", expect=404)

    api.delete(f"/instances/{instance_id}", expect=200)
    api.delete(f"/instances/{instance_id}", expect=404)


def test_health_while_starting_and_failed(site):
    starting, failed = new_id(), new_id()
    site.redis.created(starting, {"type": "command", "command": "sh",
                                  "args": ["-c", "cat >/dev/null"]}, workspace_id="w")
    site.redis.created(failed, {"type": "command", "command": "sh",
                                "args": ["-c", "echo private words >&2"]}, workspace_id="w")
    wait_state(site, starting, "starting")
    assert site.api.get(f"/instances/{starting}/health", expect=503).json["status"] == "starting"
    site.api.post(f"/instances/{starting}/health", expect=200)
    site.api.get(f"/containers/{starting}/health", expect=503)

    def failure():
        reply = site.api.get(f"/instances/{failed}/health").json
        return reply.get("status") == "error" and reply

    assert "private words" in wait_for(failure)["error"]
    assert "private words" not in site.api.get("/containers/health").text
    counts = site.api.get("/monitoring/status").json
    assert (counts["total_instances"], counts["unhealthy_containers"]) == (2, 2)
    site.api.delete("/workspaces/w", expect=200)


def test_containers_by_service_name(site):
    image = images.load(site, oci.runnable())
    body = {"service_name": "My Notes", "image": image, "port": 8000, "memory_limit": "64m"}
    created = site.api.post("/containers", body, expect=201).json
    assert (created["name"], created["limits"]["memory_bytes"]) == ("mcp-my-notes", 64 << 20)
    site.api.post("/containers", body, expect=409)
    site.api.post("/containers", {"image": image}, expect=400)

    assert [c["id"] for c in site.api.get("/containers").json["containers"]] == [created["id"]]
    assert site.api.get("/containers/My%20Notes/health", expect=200).json["healthy"]
    liveness = Api(site.port).get("/health").json
    assert liveness["containers_running"] == 1 and re.fullmatch(r"[\d.hms]+", liveness["uptime"])

    site.api.delete("/containers/my-notes", expect=200)
    assert site.api.get("/containers/my-notes", expect=404).json["error"] == "container_not_found"


def test_agentareas_settings_take_effect(make_daemon, redis):
    daemon = make_daemon(
        REDIS_URL=redis.url, CONTAINER_NAME_PREFIX="p-", CONTAINER_MANAGED_BY_LABEL="ours",
        MCP_NETWORK="net", CONTAINER_RUNTIME="podman", MAX_CONTAINERS=1,
    )
    events = redis.subscribe()
    redis.created("i", shell_spec(), name="Team Notes", workspace_id="w")
    described = wait_state(daemon, "i", "running")
    assert (described["container_name"], described["network"]) == ("p-team-notes", "net_w")
    assert described["labels"]["managed-by"] == "ours"
    assert daemon.log().count("CONTAINER_RUNTIME") == 1
    said = Instance(daemon, "i", "w", None).sh('echo "$MCP_INSTANCE_ID/$MCP_SERVICE_NAME"')
    assert said.stdout == "i/Team Notes\n"

    redis.created("one-too-many", example_spec())
    events.until("one-too-many", "failed")
    assert "MAX_CONTAINERS" in events.last_error()
