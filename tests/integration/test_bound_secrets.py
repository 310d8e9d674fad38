"""Bound secrets as an operator handles them: setting, changing, listing, and the record of use."""

import base64
import json
import re
import sqlite3

import pytest

from harness import FIXTURES, bulkhead, example_spec, peers, shell_spec, wait_for
from harness.apis import ApiMock, ask, curl, new_key, set_secret
from harness.outside import PRIVATE, PUBLIC, Proxy
from harness.wire import new_token


@pytest.fixture
def daemon(brokering):
    return brokering


def placeholder_of(instance, variable="KEY"):
    return instance.sh(f'printf %s "${variable}"').stdout


def listed(daemon, workspace):
    rows = json.loads(daemon.cli("secret", "ls", "-w", workspace, "--json").stdout)
    return {row["name"]: row for row in rows}


def test_every_form_of_reference_gets_the_placeholder(daemon, bound):
    api, first = bound()
    spec = shell_spec(environment={"WHOLE": "secret_ref:KEY", "INLINE": "<${secret:KEY}>"})
    spec["args"].append("--key=${secret:KEY}")
    instance = daemon.create(spec, workspace=first.workspace)

    placeholder = placeholder_of(first)
    assert re.fullmatch("ghp_[A-Za-z0-9]{36}", placeholder) and placeholder != api.key
    assert instance.sh("echo $WHOLE $INLINE").stdout == f"{placeholder} <{placeholder}>\n"
    assert instance.sh("cat /proc/$PPID/cmdline").stdout.endswith(f"--key={placeholder}\0")
    script = f'echo $WHOLE; curl -s -H "Authorization: Bearer $WHOLE" {api.url}'
    done = daemon.cli("exec", instance.id, "--", "sh", "-c", script)
    assert done.stdout == f"{placeholder}\nwelcome"


def test_a_value_that_follows_a_binding_at_once_keeps_it(make_daemon):
    daemon = make_daemon()
    [manager], front = daemon.pids("manager"), min(peers.fronts(daemon))

    def send(wire, body):
        before, text = peers.unread_bytes(manager), json.dumps(body).encode()
        length = f"Content-Length: {len(text)}"
        wire.send(wire.head("PUT", "/workspaces/acme/secrets/KEY", length) + text)
        wait_for(lambda: peers.unread_bytes(manager) > before, "the request to be passed on")

    with peers.wire_to(daemon, front) as first, peers.wire_to(daemon, front) as second:
        with peers.stopped(manager):
            send(first, {"value": new_key(), "hosts": ["api.test"]})
            send(second, {"value": new_key()})
        assert (first.response().status, second.response().status) == (200, 200)
    assert listed(daemon.restart(), "acme")["KEY"].get("hosts") == ["api.test:443"]


def test_a_new_value_holds_at_once_and_keeps_the_binding(daemon, bound):
    api, instance = bound()
    before = placeholder_of(instance), instance.get()["sandbox"]["pid"]
    api.key = "sk-of-another-shape"
    assert ask(instance, api) == "who are you"

    done = daemon.cli("secret", "set", "-w", instance.workspace, "KEY", input=api.key + "\n")
    assert done.stderr == f"KEY is bound to {api.host}.\n"
    assert ask(instance, api) == "welcome"
    assert (placeholder_of(instance), instance.get()["sandbox"]["pid"]) == before
    assert listed(daemon, instance.workspace)["KEY"]["stale"] == []

    daemon.cli("restart", instance.id)
    assert placeholder_of(instance) == before[0]


def test_a_new_binding_and_a_removal_hold_at_once(daemon, bound, outside, authority):
    api, instance = bound()
    second = ApiMock(outside, authority, "second.test", api.key)
    assert ask(instance, second) == "who are you"
    set_secret(daemon, instance.workspace, "KEY", api.key, hosts=[second.host])
    assert (ask(instance, api), ask(instance, second)) == ("who are you", "welcome")

    done = daemon.cli("secret", "rm", "-w", instance.workspace, "KEY")
    assert f"which breaks {instance.id}" in done.stderr
    assert ask(instance, second) == "who are you"


def test_the_list_says_who_uses_what_and_who_is_behind(daemon, bound):
    api, instance = bound(header="X-Api-Key", query="api_key")
    workspace = instance.workspace
    for name in ("CLEAR", "LATER", "UNUSED", "mcp_instance_own_CLEAR"):
        set_secret(daemon, workspace, name, "first value")
    other = daemon.create(shell_spec(env_vars=["CLEAR", "LATER"]), workspace=workspace)
    daemon.create(example_spec(env_vars=["CLEAR"]), id="own", workspace=workspace)

    assert other.id in set_secret(daemon, workspace, "CLEAR", "second value")["warnings"][0]
    warning, = set_secret(daemon, workspace, "LATER", "second value", hosts=["a.test"])["warnings"]
    assert other.id in warning and "revoke" in warning
    rows = listed(daemon, workspace)
    assert {name: (row["used_by"], row["stale"]) for name, row in rows.items()} == {
        "KEY": ([instance.id], []), "CLEAR": ([other.id], [other.id]), "UNUSED": ([], []),
        "LATER": ([other.id], [other.id]), "mcp_instance_own_CLEAR": (["own"], []),
    }
    table = daemon.cli("secret", "ls", "-w", workspace).stdout
    assert re.search(rf"KEY .* {api.host} +X-Api-Key +api_key +{instance.id}\b", table)
    assert re.search(r"LATER .* a\.test:443 +Authorization ", table)

    daemon.cli("restart", other.id)
    assert not any(row["stale"] for row in listed(daemon, workspace).values())
    assert placeholder_of(other, "LATER") != placeholder_of(other, "CLEAR") == "second value"


@pytest.mark.parametrize("body, fix", [
    ({"hosts": ["https://api.test/v1"]}, "no URL"),
    ({"hosts": ["a.test", "*.api.test"]}, "host 2: name each host"),
    ({"hosts": ["a.test,b.test"]}, "name each host"),
    ({"hosts": ["203.0.113.10"]}, "no address"),
    ({"hosts": ["localhost"]}, "another machine"),
    ({"hosts": ["api.test:0"]}, "1 to 65535"),
    ({"hosts": ["api.test:80"]}, "only over https"),
    ({"hosts": []}, "1 to 16 hosts"),
    ({"hosts": "api.test"}, '["api.example.com"]'),
    ({"hosts": [f"h{i}.test" for i in range(17)]}, "1 to 16 hosts"),
    ({"host": "api.test"}, '"hosts"'),
    ({"header": "X-Api-Key"}, "--host"),
    ({"hosts": ["api.test"], "header": "Authorization: Bearer"}, "a name alone"),
    ({"hosts": ["api.test"], "header": "Host"}, "cannot carry"),
    ({"hosts": ["api.test"], "query": "a=b"}, "a name alone"),
    ({"hosts": ["api.test"], "unbind": True}, "either"),
    ({"unbind": "yes"}, '"unbind": true'),
    ({"hosts": ["api.test"], "value": "short"}, "8 to 8192"),
    ({"hosts": ["api.test"], "value": "line one\r\nX: two"}, "character 9"),
])
def test_a_bad_binding_is_refused_with_the_fix(daemon, body, fix):
    reply = set_secret(daemon, "bad", "KEY", **{"value": "a good value", **body}, expect=400)
    assert fix in reply["message"]
    assert not listed(daemon, "bad")


def test_nothing_but_the_value_undoes_a_binding(daemon, bound, outside, authority):
    api, instance = bound()
    workspace, other = instance.workspace, ApiMock(outside, authority, "elsewhere.test")
    path = f"/workspaces/{workspace}/secrets/KEY"
    token = new_token(daemon, workspace, "--role", "manage")
    for caller in (daemon.api, daemon.api.with_token(token)):
        for body in ({"unbind": True}, {"hosts": [other.host]}, {"header": "X-Other"},
                     {"value": None, "unbind": True}):
            caller.put(path, body, expect=400)
    for flags in (["--unbind"], ["--host", other.host]):
        done = daemon.cli("secret", "set", "-w", workspace, "KEY", *flags, input="", check=False)
        assert done.returncode == 1

    assert ask(instance, api, "/echo") != "who are you"
    names = {"workspace": workspace, "id": instance.id, "name": "KEY"}
    routes = [route for route, methods in daemon.api.get("/openapi.json").json["paths"].items()
              if "get" in methods and not route.startswith("/mcp")
              and not route.endswith("/events")]
    assert "/secrets" in routes
    for route in routes:
        filled = re.sub(r"\{(\w+)\}", lambda found: names.get(found[1], instance.id), route)
        assert api.key not in daemon.api.get(filled).text, route
    assert api.key not in daemon.log()

    set_secret(daemon, workspace, "DOCKER_AUTH_CONFIG", '{"auths": {}}', hosts=[api.host])
    pull = daemon.cli("image", "pull", "-w", workspace, f"{other.host}/a", check=False)
    assert "DOCKER_AUTH_CONFIG is bound" in pull.stderr

    daemon.cli("secret", "set", "-w", workspace, "KEY", "--unbind", input=api.key)
    assert listed(daemon, workspace)["KEY"]["stale"] == [instance.id]
    daemon.cli("restart", instance.id)
    assert placeholder_of(instance) == api.key


def test_each_use_is_recorded(daemon, bound):
    api, instance = bound()
    assert ask(instance, api, "/repos/a?q=private") == "welcome"
    assert curl(instance, api.url + "/without") == "who are you"
    api.key = "revoked"
    assert ask(instance, api, "/late", "-d x") == "who are you"

    def records():
        found = json.loads(daemon.cli("audit", "--type=secret", "--json", instance.id).stdout)
        return len(found) >= 2 and found

    fields = ("secret", "host", "port", "method", "path", "status", "outcome")
    assert [tuple(record[name] for name in fields) for record in wait_for(records, "records")] == [
        ("KEY", api.name, api.port, "GET", "/repos/a", 200, "ok"),
        ("KEY", api.name, api.port, "POST", "/late", 401, "error"),
    ]
    assert f"secret KEY  GET {api.host}/repos/a  200" in daemon.cli("audit", instance.id).stdout


def test_it_outlasts_each_process_and_a_restart(outside, authority, make_daemon):
    own = make_daemon(SSL_CERT_FILE=authority.path)
    api = ApiMock(outside, authority, "lasting.test", new_key())
    set_secret(own, "a", "KEY", api.key, hosts=[api.host])
    assert own.create().mcp.tools() and not own.pids("broker")
    instance = own.create(shell_spec(env_vars=["KEY"]), workspace="a")
    given = instance.sh("echo $KEY; cat /etc/bulkhead/ca-host.crt").stdout

    for program in ("broker", "gateway", "manager"):
        peers.kill(own, *own.pids(program))
        own.wait_ready()
        api.key = new_key()
        set_secret(own, "a", "KEY", api.key)
        assert ask(instance, api, f"/{program}") == "welcome"
        wait_for(lambda: f"/{program}" in own.cli("audit").stdout, "its record")

    own.restart()
    assert instance.sh("echo $KEY; cat /etc/bulkhead/ca-host.crt").stdout == given
    assert ask(instance, api) == "welcome"
    instance.delete()
    wait_for(lambda: not own.pids("broker"), "the broker to leave")

    own.stop()
    with sqlite3.connect(own.state / "state.db") as database:
        database.execute("UPDATE secrets SET sealed = replace(sealed, 'bound1:', 'bound2:')")
    database.close()
    own.start()
    assert "newer Bulkhead" in own.post_instance(example_spec(env_vars=["KEY"]), workspace="a").text
    assert "--host again" in set_secret(own, "a", "KEY", api.key, expect=400)["message"]


def test_behind_a_proxy(outside, authority, make_daemon):
    api = ApiMock(outside, authority, "far.test", new_key())
    proxy = Proxy("Basic " + base64.b64encode(b"me:pass").decode())
    proxy.routes = {"far.test:443": (PUBLIC, api.port)}
    port = outside.serve(PRIVATE, proxy).port
    own = make_daemon(SSL_CERT_FILE=authority.path, HTTPS_PROXY=f"http://me:pass@{PRIVATE}:{port}")
    set_secret(own, "a", "KEY", api.key, hosts=["FAR.test."])
    instance = own.create(shell_spec(env_vars=["KEY"]), workspace="a")
    assert curl(instance, 'https://far.test -H "Authorization: Bearer $KEY"') == "welcome"
    assert proxy.asked == ["far.test:443"] and api.seen[0].headers["Host"] == "far.test"


def test_under_a_policy_that_requires_sni(daemon, bound):
    api, first = bound()
    spec = shell_spec(env_vars=["KEY"], egress=[api.host, "sni=required"])
    assert ask(daemon.create(spec, workspace=first.workspace), api) == "welcome"


def test_a_remote_instance_takes_it_only_to_its_host(daemon, bound, outside, authority):
    api, first = bound()
    other = ApiMock(outside, authority, "remote.test")
    for mock in (api, other):  # neither speaks MCP, which the first request finds out
        spec = {"type": "remote", "url": mock.url + "/mcp",
                "headers": {"Authorization": "Bearer ${secret:KEY}"}}
        daemon.post_instance(spec, workspace=first.workspace)
        wait_for(lambda: mock.seen, "a request")
    assert api.got(api.key) and not other.got(api.key)


def test_run_binds_one(outside, authority):
    api = ApiMock(outside, authority, "run.test", new_key())
    script = f'curl -s -H "X-Api-Key: $KEY" {api.url}; echo; cat /proc/[0-9]*/environ'
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call",
            "params": {"name": "sh", "arguments": {"script": script}}}
    server = ["--", "/usr/bin/python3", "-c", (FIXTURES / "shell_server.py").read_text()]
    env = {"KEY": api.key, "SSL_CERT_FILE": authority.path}
    done = bulkhead("run", "--stdio", "--secret", "KEY", "--host", api.host, "--header",
                    "X-Api-Key", *server, env=env, input=json.dumps(call) + "\n")
    assert "welcome" in done.stdout and "KEY=ghp_" in done.stdout
    assert api.key not in done.stdout + done.stderr

    for flags, fix in ((["--secret", "KEY"], "needs a --host"),
                       (["--host", "a.test", "--secret", "KEY"], "goes after"),
                       (["--secret", "UNSET", "--host", "a.test"], "export it"),
                       (["--secret", f"KEY={api.key}"], "the name of a variable")):
        done = bulkhead("run", *flags, *server, env=env, check=False)
        assert done.returncode == 2 and fix in done.stderr and api.key not in done.stderr
