"""GET /metrics and the example alert rules. OOM kills are counted in vm/test_limits.py."""

import contextlib
import json
import re
from urllib.parse import urlencode

import yaml

from harness import Api, Instance, Process, example_spec, require_tool, run, shell_spec, wait_for
from harness.agentarea import metric, wait_state
from harness.host import SOURCE, free_port
from harness.images import pulled, refused_pull
from harness.oci import runnable
from harness.outside import PRIVATE, PUBLIC, greet


def test_metrics_count_what_happened_and_pass_promtool(make_daemon, redis):
    daemon = make_daemon(REDIS_URL=redis.url)
    instance = daemon.create(shell_spec(), workspace='a"\\b')
    label = '{workspace="a\\"\\\\b"}'
    instance.sh("true")
    wait_for(lambda: metric(daemon, "calls_total" + label) == 2, "the handshake and the call")
    instance.sh("i=0; while [ $i -lt 20000 ]; do i=$((i + 1)); done")
    wait_for(lambda: metric(daemon, "calls_total" + label) == 3, "the second call")
    assert metric(daemon, "call_duration_seconds_count") == 3
    cpu = metric(daemon, "workspace_cpu_seconds_total" + label)
    assert cpu > 0

    instance.mcp.post({"jsonrpc": "2.0", "id": 99, "method": "tools/call",
                       "params": {"name": "sh", "arguments": {"script": "kill -9 $PPID"}}})
    wait_for(lambda: metric(daemon, "launches_total" + label) == 2, "the second launch")
    assert metric(daemon, "restarts_total" + label) == 1
    assert metric(daemon, "call_errors_total" + label) == 1
    assert metric(daemon, "workspace_cpu_seconds_total" + label) >= cpu
    assert metric(daemon, 'launch_duration_seconds_bucket{le="+Inf"}') == 2
    assert metric(daemon, "instances" + label[:-1] + ',state="running"}') == 1
    assert metric(daemon, "pool_hits_total") + metric(daemon, "pool_misses_total") == 2
    Api(daemon.port).get("/metrics", expect=401)
    wait_for(lambda: metric(daemon, "auth_failures_total") == 1, "the front's report")

    promtool, text = require_tool("promtool"), daemon.api.get("/metrics").text
    run([promtool, "check", "metrics"], input=text)
    rules = SOURCE / "examples/alerts.yml"
    run([promtool, "check", "rules", rules], root=True)
    (group,) = yaml.safe_load(rules.read_text())["groups"]
    expressions = " ".join(rule["expr"] for rule in group["rules"])
    families = set(re.findall(r"^# TYPE (\w+)", text, re.M))
    names = re.findall(r"bulkhead_(?!fleet_)\w+", expressions)  # the fleet lane has those
    assert {name.removesuffix("_bucket") for name in names} <= families
    manual = (SOURCE / "docs/monitoring.md").read_text()
    assert [name for name in families if f"`{name.removeprefix('bulkhead_')}`" not in manual] == []


def test_egress_is_counted_also_without_a_workspace(outside, dial, make_daemon, redis):
    allowed, denied = (outside.serve(address, greet("mock")).port for address in (PUBLIC, PRIVATE))
    daemon = make_daemon(BULKHEAD_HOST_MOUNTS=dial.directory, REDIS_URL=redis.url)
    redis.created("alone", dial.spec())
    wait_state(daemon, "alone", "running")

    for workspace, instance in (("", Instance(daemon, "alone", None, None)),
                                ("w", daemon.create(dial.spec(), workspace="w"))):
        dial.many(instance, [(PUBLIC, allowed), (PUBLIC, allowed), (PRIVATE, denied)])
        label = f'{{workspace="{workspace}"}}'
        wait_for(lambda: metric(daemon, "egress_denials_total" + label) == 1, "the denial")
        assert metric(daemon, "egress_connections_total" + label) == 2


def test_pulls_sleep_and_throttling_are_counted(make_daemon, make_mock, authority):
    registry = make_mock()
    daemon = make_daemon(BULKHEAD_REGISTRY_CA=authority.path, BULKHEAD_REGISTRIES=registry.host,
                         BULKHEAD_WORKSPACE_CONNECTIONS=2)
    reference = registry.push("app", runnable())
    pulled(daemon, reference)
    for _ in range(2):
        refused_pull(daemon, reference + "0")
    assert (metric(daemon, "pulls_total"), metric(daemon, "pull_failures_total")) == (1, 2)
    assert metric(daemon, "pull_duration_seconds_count") == 3

    instance = daemon.create(example_spec(idle_timeout="200ms"), workspace="w")
    wait_state(daemon, instance.id, "sleeping")
    assert metric(daemon, 'sleeps_total{workspace="w"}') == 1
    assert metric(daemon, 'wakes_total{workspace="w"}') == 0
    assert metric(daemon, 'instances{workspace="w",state="sleeping"}') == 1
    instance.mcp.text("echo", {"message": "awake"})
    assert metric(daemon, 'wakes_total{workspace="w"}') == 1

    token = daemon.api.post("/tokens", {"workspace_id": "busy", "role": "manage"}).json["token"]
    tenant = daemon.api.with_token(token)
    with tenant.open("GET", "/events"), tenant.open("GET", "/events"):
        tenant.get("/instances", expect=429)
    wait_for(lambda: metric(daemon, 'throttled_requests_total{workspace="busy"}') == 1,
             "the front's report")
    assert metric(daemon, 'throttled_requests_total{workspace="w"}') == 0


def test_instances_share_the_room_for_their_own_metrics(make_daemon):
    daemon = make_daemon(BULKHEAD_METRICS_INSTANCES=4)
    many = [daemon.create(workspace="large") for _ in range(5)]
    small = daemon.create(workspace="small")
    small.mcp.call("echo", {"message": "hi"})
    label = f'{{workspace="small",instance_id="{small.id}"}}'

    def listed(api):
        return re.findall(r'instance_calls_total{.*instance_id="(.*)"}', api.get("/metrics").text)

    wait_for(lambda: metric(daemon, "instance_calls_total" + label) == 2, "its calls")
    assert listed(daemon.api) == [instance.id for instance in (*many[:3], small)]
    assert metric(daemon, "instances_unlisted") == 2
    token = daemon.cli("token", "create", "-w", "small", "--role", "manage").stdout.strip()
    assert listed(daemon.api.with_token(token)) == [small.id]


def test_every_query_of_the_dashboard_returns_data(daemon, scratch):
    client, port = daemon.create(workspace="acme").mcp, free_port()
    (scratch / "prometheus.yml").write_text(yaml.dump({"scrape_configs": [{
        "job_name": "bulkhead", "scrape_interval": "500ms",
        "authorization": {"credentials": daemon.token},
        "static_configs": [{"targets": [f"127.0.0.1:{daemon.port}"]}],
    }]}))
    panels = json.loads((SOURCE / "examples/dashboard.json").read_text())["panels"]
    queries = [target["expr"].replace("$workspace", ".*").replace("$__rate_interval", "1m")
               for panel in panels for target in panel["targets"]]

    def has_data(query):
        client.call("echo", {"message": "hi"})
        with contextlib.suppress(ConnectionError):
            reply = Api(port).get(f"/api/v1/query?{urlencode({'query': query})}")
            rows = reply.json["data"]["result"] if reply.status == 200 else []
            return any(row["value"][1] != "NaN" for row in rows)

    with Process([require_tool("prometheus"), f"--web.listen-address=127.0.0.1:{port}",
                  "--config.file=prometheus.yml", "--storage.tsdb.path=data"], cwd=scratch):
        assert len(queries) >= len(panels) > 0
        for query in queries:
            wait_for(lambda: has_data(query), query)
