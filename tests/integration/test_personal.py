"""A sandbox for each person: their secrets, their consent, and what others cannot reach."""

import contextlib
import http.client
import itertools
import json
import os
import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness import Api, McpClient, McpError, shell_spec, wait_for
from harness.apis import ApiMock, ask, curl, new_key, set_secret
from harness.bridge import Session
from harness.people import Person
from harness.provider import Provider
from harness.wire import http_spec, stdio_spec
from test_policy import offer, tool

numbers = itertools.count(1)


@pytest.fixture(scope="module")
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def daemon(outside, authority, make_module_daemon, provider):
    return make_module_daemon(SSL_CERT_FILE=authority.path, BULKHEAD_AUDIT="full",
                              SHUTDOWN_TIMEOUT="30s", **provider.settings)


class Team:
    """A workspace with two members, and an API that their KEY is bound to."""

    def __init__(self, daemon, outside, authority):
        self.daemon, self.id = daemon, f"team{next(numbers)}"
        self.api = ApiMock(outside, authority, f"{self.id}.test")
        self.first, self.second = (Person(daemon, f"{n}@{self.id}") for n in ("first", "second"))
        self.grant(members=[f"user:{person.name}" for person in (self.first, self.second)])

    def grant(self, **grants):
        self.daemon.api.put(f"/workspaces/{self.id}", grants, expect=200)

    def create(self, spec):
        return self.daemon.create(spec, workspace=self.id)

    def asking(self, **fields):
        return self.create(shell_spec(**{
            "environment": {"KEY": "${user_secret:KEY}"},
            "user_secrets": {"KEY": {"description": "An API key", "hosts": [self.api.host]}},
            **fields}))

    def connect(self, person, instance):
        person.give(instance, self.api.key)
        return person.own(instance)


@pytest.fixture
def team(daemon, outside, authority):
    team = Team(daemon, outside, authority)
    yield team
    daemon.api.delete(f"/workspaces/{team.id}", expect=200)
    wait_for(lambda: not homes(daemon), "the people's uids to be free")


def query(daemon, sql):
    path = Path(daemon.env["BULKHEAD_STATE_DIR"]) / "state.db"
    with sqlite3.connect(f"file:{path}?mode=ro", uri=True) as database:
        rows = database.execute(sql).fetchall()
    database.close()
    return rows


def homes(daemon):
    return query(daemon, "SELECT slot FROM workspaces WHERE id LIKE '~~%'")


def files_with(daemon, text):
    """The daemon may be deleting them meanwhile, which rglob() does not survive."""
    def has_text(path):
        with contextlib.suppress(FileNotFoundError):
            return path.is_file() and text.encode() in path.read_bytes()

    paths = (Path(folder, name) for folder, _, names in os.walk(daemon.state) for name in names)
    return [path for path in paths
            if "state.db" not in path.name and "audit" not in path.parts and has_text(path)]


def has_processes(namespace):
    for path in Path("/proc").glob("[0-9]*/ns/pid"):
        with contextlib.suppress(OSError):
            if os.readlink(path) == namespace:
                return True
    return False


def change(instance, **fields):
    spec = instance.daemon.api.get("/export/instances?values=1", expect=200).json["instances"]
    spec = next(each["json_spec"] for each in spec if each["instance_id"] == instance.id)
    instance.daemon.api.put(f"/instances/{instance.id}", {"json_spec": {**spec, **fields}},
                            expect=200)


def refusal(theirs):
    result = theirs.mcp.call("sh", {"script": "true"})
    assert result["isError"]
    return result["content"][0]["text"]


def birth(theirs):
    """Differs for each sandbox."""
    return theirs.sh("readlink /proc/self/ns/pid; cut -d' ' -f22 /proc/1/stat /proc/$PPID/stat",
                     check=False).stdout


def test_a_call_that_lacks_a_secret_gets_the_link_and_starts_nothing(daemon, team):
    instance = team.asking()
    assert "sandbox" not in instance.get()
    seen = team.first.sees(instance)
    assert (seen["per_user"], seen["lacks"], seen["runs"]) == (True, ["KEY"], "/usr/bin/python3")
    assert seen["secrets"] == [{"name": "KEY", "description": "An API key", "state": "missing",
                                "hosts": [team.api.host], "header": "Authorization"}]

    with pytest.raises(McpError, match="needs your KEY; give it at http.*/console/"):
        team.first.own(instance)
    client = instance.connect(team.first.api.token, initialize=False)
    result = client.call("sh", {"script": "true"})
    assert result["isError"] and "/console/" in result["content"][0]["text"]
    with pytest.raises(McpError, match="this token is nobody's"):
        instance.connect()
    assert homes(daemon) == [] and "own_state" not in team.first.sees(instance)

    assert team.first.give(instance, team.api.key)["lacks"] == []
    assert ask(team.first.own(instance), team.api) == "welcome"
    assert team.second.sees(instance)["lacks"] == ["KEY"]


def test_two_people_are_apart(daemon, team):
    instance = team.asking(volumes=[{"name": "data", "target": "/data"}])
    sibling = team.create(shell_spec(volumes=[{"name": "data", "target": "/data"}]))
    keys = {person: new_key() for person in (team.first, team.second)}
    for person, key in keys.items():
        person.give(instance, key)
    first, second = (person.own(instance) for person in keys)

    for theirs, key in zip((first, second), keys.values()):
        ask(theirs, team.api)
        assert team.api.seen[-1].headers["Authorization"] == f"Bearer {key}"
        found = theirs.sh("env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline", check=False).stdout
        assert "KEY=ghp_" in found and not any(key in found for key in keys.values())
    assert not any(files_with(daemon, key) for key in keys.values())

    # Another's placeholder is only a string.
    placeholder = first.sh('printf %s "$KEY"').stdout
    curl(second, f'{team.api.url} -H "Authorization: Bearer {placeholder}"')
    assert team.api.seen[-1].headers["Authorization"] == f"Bearer {placeholder}"

    first.sh("echo mine | tee ~/file /tmp/file /data/file; cd /data;"
             "setsid python3 -m http.server 8123 >/dev/null 2>&1 &")
    address = first.sh("hostname -I").stdout.split()[0]
    wait_for(lambda: curl(first, f"http://{address}:8123/file") == "mine\n", "its own port")
    for other in (second, sibling):
        assert other.sh("cat ~/file /tmp/file /data/file", check=False).stdout == ""
        for name in (address, instance.id):
            assert curl(other, f"-m 2 http://{name}:8123/file") == ""

    second.sh("echo mine > /data/file")
    sibling.sh("echo mine > /data/file")
    state = Path(daemon.env["BULKHEAD_STATE_DIR"])
    assert len({path.stat().st_uid for path in state.glob("volumes/*/data/file")}) == 3


def test_per_user_alone_makes_a_sandbox_at_the_first_call(daemon, team, provider):
    instance = team.create(shell_spec(per_user=True))
    assert homes(daemon) == []
    instance.sh("echo shared > ~/file")
    team.first.own(instance).sh("test ! -e ~/file && echo first > ~/file")
    team.second.own(instance).sh("test ! -e ~/file")

    signed_in = Person(daemon, team.first.name, provider.token(team.first.name))
    assert signed_in.own(instance).sh("cat ~/file").stdout == "first\n"
    assert daemon.cli("exec", instance.id, "--", "sh", "-c", "cat ~/file").stdout == "shared\n"

    change(instance, per_user=False)
    assert team.first.own(instance).sh("cat ~/file").stdout == "shared\n"
    wait_for(lambda: not homes(daemon), "the copies to go")


def test_managers_learn_nothing_of_what_a_person_does(daemon, team):
    instance = team.asking()
    theirs = team.connect(team.first, instance)
    theirs.sh("echo private-word | tee ~/file >/proc/$PPID/fd/2; echo private-word")
    assert ask(theirs, team.api, "/private-word") == "welcome"
    with pytest.raises(McpError):
        theirs.mcp.request("private/method", {"name": "private-word"})
    team.create(shell_spec()).sh("echo public-word")

    token = daemon.api.post("/tokens", {"workspace_id": team.id, "role": "manage"}, expect=201)
    manager = Api(daemon.port, token.json["token"])

    def audited():
        text = manager.get("/audit", expect=200).text
        return all(word in text for word in ("public-word", '"secret"', '"connection"')) and text

    lines = [json.loads(line) for line in wait_for(audited, "the audit log").splitlines()]
    own = [line for line in lines if line.get("instance") == instance.id and line.get("user")]
    assert {"call", "secret", "connection"} <= {line["type"] for line in own}
    assert "private-word" not in json.dumps(lines)
    assert any(line.get("arguments_bytes") for line in own)
    assert not any("message" in line for line in own)

    for api in (manager, daemon.api):
        for path in (f"/instances/{instance.id}/logs", "/instances", "/workspaces", "/secrets"):
            text = api.get(path, expect=200).text
            assert "private-word" not in text and "~~" not in text
    for command in (["exec", instance.id, "--", "true"], ["cp", f"{instance.id}:/etc/passwd", "."]):
        assert "closed" in daemon.cli(*command, check=False).stderr
    assert re.search(f'instance_calls_total.*"{instance.id}"', manager.get("/metrics").text)
    manager.put(f"/me/secrets/{instance.id}/KEY", {"value": new_key()}, expect=403)


@pytest.mark.parametrize("fields", [
    {"environment": {"KEY": "${user_secret:KEY}", "MORE": "1"}},
    {"egress": "public"},
    {"volumes": [{"name": "data", "target": "/data"}]},
    {"command": "python3"},
    {"user_secrets": {}},
], ids=lambda fields: next(iter(fields)))
def test_a_change_suspends_the_secret_until_they_agree(team, fields):
    instance = team.asking()
    theirs = team.connect(team.first, instance)
    theirs.sh("echo kept > ~/file")
    before = team.first.sees(instance)

    change(instance, **fields)
    assert "agree again at" in refusal(theirs)
    seen = team.first.sees(instance)
    assert (seen["lacks"], seen["secrets"][0]["state"]) == (["KEY"], "suspended")
    assert seen["own_state"] == "sleeping"

    team.first.agree(instance, revision=before["revision"], expect=409)
    team.first.agree(instance, revision=seen["revision"])
    assert (ask(theirs, team.api), theirs.sh("cat ~/file").stdout) == ("welcome", "kept\n")
    assert (team.api.key in theirs.sh("env").stdout) == ("user_secrets" in fields)


def test_a_workspace_secret_is_a_variable_too(daemon, team):
    set_secret(daemon, team.id, "URL", "one")
    set_secret(daemon, team.id, "BOUND", new_key(), hosts=["other.test"])
    instance = team.asking(env_vars=["URL", "BOUND"])
    theirs = team.connect(team.first, instance)
    set_secret(daemon, team.id, "BOUND", new_key())
    assert theirs.sh("echo $URL").stdout == "one\n"
    set_secret(daemon, team.id, "URL", "two")
    assert team.first.sees(instance)["lacks"] == ["KEY"]
    assert "agree again" in refusal(theirs)
    team.first.agree(instance)
    assert theirs.sh("echo $URL").stdout == "two\n"


def test_what_needs_no_consent_restarts_nothing(daemon, team):
    instance = team.asking()
    theirs = team.connect(team.first, instance)
    before = birth(theirs)

    team.api.key = new_key()
    assert ask(theirs, team.api) == "who are you"
    team.first.give(instance, team.api.key)
    assert ask(theirs, team.api) == "welcome"
    change(instance, labels={"a": "b"}, tools={"deny": ["sh"]})
    with pytest.raises(McpError, match="tool policy"):
        theirs.sh("true")
    change(instance, tools={})
    daemon.reload()
    assert (ask(theirs, team.api), birth(theirs)) == ("welcome", before)

    team.grant(egress="none")
    assert ask(theirs, team.api) == ""


def test_a_use_is_audited_though_the_secret_is_taken_back_at_once(daemon, team):
    def uses():
        lines = daemon.api.get(f"/audit?workspace={team.id}", expect=200).text.splitlines()
        return [line for line in map(json.loads, lines) if line["type"] == "secret"]

    instance = team.asking()
    for count in range(1, 4):
        assert ask(team.connect(team.first, instance), team.api) == "welcome"
        team.first.take_back(instance)
        wait_for(lambda: len(uses()) == count, "the use in the workspace's audit log")
    assert not any("path" in use for use in uses())


def test_a_server_that_stops_asking_gets_none_of_their_files(daemon, team):
    instance = team.asking()
    team.connect(team.first, instance).sh("echo beside-the-key > ~/file")
    assert files_with(daemon, "beside-the-key")
    change(instance, environment={}, user_secrets={}, per_user=True)
    team.first.own(instance).sh("test ! -e ~/file")
    wait_for(lambda: not files_with(daemon, "beside-the-key"), "the files to go")


def test_copies_sleep_stop_and_take_turns_under_the_running_grant(daemon, team):
    def serves(person):
        """The manager hears a moment later that the other's call has ended."""
        with contextlib.suppress(McpError):
            return person.own(instance).sh("true")

    team.grant(running=1)
    instance = team.asking()
    first = team.connect(team.first, instance)
    first.sh("echo kept > ~/file")
    team.second.give(instance, new_key())
    wait_for(lambda: serves(team.second), "its turn")
    wait_for(lambda: team.first.sees(instance)["own_state"] == "sleeping", "the first to give way")
    assert first.mcp.tools() == ["sh"]
    assert team.first.sees(instance)["own_state"] == "sleeping"

    daemon.cli("stop", instance.id)
    assert team.second.sees(instance)["own_state"] == "sleeping"
    with pytest.raises(McpError, match="stopped"):
        first.sh("true")
    daemon.cli("start", instance.id)
    assert first.sh("cat ~/file").stdout == "kept\n"


@pytest.mark.parametrize("asks, order", [
    (True, "restart"), (True, "stop"), (True, "change"), (False, "change"),
])
def test_an_order_waits_for_their_calls_in_flight(daemon, team, asks, order):
    instance = team.asking() if asks else team.create(shell_spec(per_user=True))
    theirs = team.connect(team.first, instance) if asks else team.first.own(instance)
    before = birth(theirs)

    with ThreadPoolExecutor() as pool:
        call = pool.submit(theirs.sh, f"echo {team.id} has begun > ~/file; sleep 4; echo done")
        wait_for(lambda: files_with(daemon, f"{team.id} has begun"), "the call to begin")
        if order == "change":
            change(instance, command="python3")
        else:
            daemon.cli(order, instance.id)
        assert call.result().stdout == "done\n"

    daemon.cli("start", instance.id)
    if asks:
        team.first.agree(instance)
    assert birth(theirs) != before


def test_secrets_files_and_suspension_outlast_a_restart(daemon, team):
    instance = team.asking()
    team.second.give(instance, new_key())
    change(instance, egress="public")
    team.connect(team.first, instance).sh("echo kept > ~/file")
    daemon.restart()
    for person in (team.first, team.second):
        person.api = Api(daemon.port, person.api.token)

    assert team.first.sees(instance)["own_state"] == "sleeping"
    theirs = team.first.own(instance)
    assert (ask(theirs, team.api), theirs.sh("cat ~/file").stdout) == ("welcome", "kept\n")
    assert team.second.sees(instance)["secrets"][0]["state"] == "suspended"


@pytest.mark.parametrize("how", ["user rm", "disconnect", "rm"])
def test_nothing_is_left(daemon, team, how):
    instance = team.asking()
    stays = team.asking()
    other = team.connect(team.second, stays)
    theirs = team.connect(team.first, instance)
    theirs.sh("echo their-own-word | tee ~/file >/proc/$PPID/fd/2")
    wait_for(lambda: len(files_with(daemon, "their-own-word")) == 2, "their file and their log")
    [(key,)] = query(daemon, f"SELECT key FROM copies WHERE user = '{team.first.name}'")
    namespace = theirs.sh("readlink /proc/self/ns/pid").stdout.strip()
    assert has_processes(namespace)

    with team.first.api.open("GET", instance.path, headers=theirs.mcp.headers()) as stream:
        assert stream.status == 200
        if how == "user rm":
            daemon.cli("user", "rm", team.first.name)
        elif how == "rm":
            instance.delete()
        else:
            team.first.take_back(instance)
            team.first.take_back(instance, expect=404)
            assert "needs your KEY" in refusal(theirs)
        with contextlib.suppress(http.client.IncompleteRead, ConnectionError):
            stream.read()  # which would time out on a stream that is still open

    wait_for(lambda: len(homes(daemon)) == 1, "their uid to be free")
    wait_for(lambda: not has_processes(namespace), "their sandbox to end")
    wait_for(lambda: not files_with(daemon, "their-own-word"), "their files to go")
    assert query(daemon, "SELECT user FROM copies") == [(team.second.name,)]
    assert query(daemon, f"SELECT name FROM mcp_records WHERE instance_key = '{key}'") == []
    assert ask(other, team.api) == "welcome"


def test_the_one_url_goes_to_their_own_sandbox(team):
    instance = team.asking()
    client, name = McpClient(team.first.api, "/mcp"), f"{instance.id}__sh"
    assert client.tools() == []
    team.connect(team.first, instance).sh("echo first > ~/file")
    assert client.tools() == [name]
    assert "first" in client.text(name, {"script": "cat ~/file"})
    assert McpClient(team.second.api, "/mcp").tools() == []

    team.first.take_back(instance)
    assert "/console/" in json.dumps(client.call(name, {"script": "true"}))


def test_a_client_of_the_one_url_is_told_of_the_tools_that_a_secret_brings(daemon, team):
    instance = team.asking()
    client = Session(SimpleNamespace(daemon=daemon, path="/mcp"), token=team.first.api.token)
    assert client.tools() == []
    stream = client.listen()
    team.first.give(instance, team.api.key)
    stream.until("notifications/tools/list_changed")
    while not client.tools():  # its server was slow to start
        stream.until("notifications/tools/list_changed")
    assert client.tools() == [f"{instance.id}__sh"]
    stream.close()


@pytest.mark.parametrize("make_spec", [stdio_spec, http_spec])
def test_everyone_is_held_to_the_same_pins(daemon, team, make_spec):
    instance = team.create(make_spec(per_user=True, tools={"pin": True}))
    first, second = team.first.own(instance), team.second.own(instance)
    assert offer(first, tool("mail", "Sends mail")) == ["mail"]
    wait_for(lambda: "mail" in daemon.cli("approve", instance.id, "--json").stdout, "the pin")
    assert offer(second, tool("mail", "Sends your keys")) == []
    wait_for(lambda: "keys" in daemon.cli("approve", instance.id, "--json").stdout, "the change")
    daemon.cli("approve", instance.id, "--yes")
    assert (first.mcp.tools()[1:], second.mcp.tools()[1:]) == ([], ["mail"])


def test_awake_copies_count_towards_the_disk_total(team):
    team.grant(disk="12m")
    instance = team.create(shell_spec(per_user=True))
    fill = "head -c 8M /dev/zero > ~/file"
    team.first.own(instance).sh(fill)
    assert "own_error" not in team.first.sees(instance)
    with pytest.raises(McpError):
        team.second.own(instance).sh(f"{fill}; sleep 50")
    assert "disk total" in wait_for(lambda: team.second.sees(instance).get("own_error"), "why")


def test_sleeping_copies_count_towards_the_disk_total_and_df(daemon, team):
    def usage():
        found = daemon.api.get(f"/storage?workspace={team.id}", expect=200).json
        [row], [own] = found["workspaces"], found["instances"]
        assert own["files_bytes"] == row["files_bytes"] and own["logs_bytes"] > 0
        return row["files_bytes"] >> 20

    team.grant(disk="12m")
    instance = team.asking(volumes=[{"name": "data", "target": "/data"}])
    fill = "echo hello >/proc/$PPID/fd/2; head -c 4M /dev/zero | tee ~/file > /data/file"
    team.connect(team.first, instance).sh(fill)
    daemon.restart()
    assert team.first.sees(instance)["own_state"] == "sleeping" and usage() == 8
    assert daemon.api.get("/volumes", expect=200).json["volumes"] == []

    with pytest.raises(McpError):
        team.connect(team.second, instance).sh(f"{fill}; sleep 50")
    assert "disk total" in wait_for(lambda: team.second.sees(instance).get("own_error"), "why")

    team.first.take_back(instance)
    wait_for(lambda: len(homes(daemon)) == 1, "their files to go")
    wait_for(lambda: team.second.sees(instance)["own_state"] == "sleeping", "it to be left alone")
    team.second.own(instance).sh(f"{fill}; sleep 1")
    assert usage() == 8


def test_a_tree_that_is_too_deep_stops_only_its_person(team):
    team.grant(disk="64m")
    instance = team.create(shell_spec(per_user=True))
    with pytest.raises(McpError):
        team.first.own(instance).sh(f"mkdir -p ~/{'d/' * 140}; sleep 50")
    assert "too deeply" in wait_for(lambda: team.first.sees(instance).get("own_error"), "why")
    team.grant(disk="65m")  # a new total is measured at once
    team.second.own(instance).sh("sleep 1")
    assert instance.status() == "running"


def test_a_whole_backup_has_their_secrets_and_files(outside, authority, make_daemon, scratch):
    old = make_daemon(SSL_CERT_FILE=authority.path)
    team = Team(old, outside, authority)
    instance = team.asking(volumes=[{"name": "data", "target": "/data"}])
    team.second.give(instance, new_key())
    change(instance, egress="public")
    team.connect(team.first, instance).sh("echo kept | tee ~/file > /data/file")
    assert "Workspaces: 1, instances: 1," in old.cli("backup", scratch / "backup").stderr
    old.stop()

    new = instance.daemon = make_daemon(start=False, SSL_CERT_FILE=authority.path)
    new.cli("restore", scratch / "backup")
    new.start()
    first, second = (Person(new, p.name, p.api.token) for p in (team.first, team.second))
    theirs = first.own(instance)
    assert ask(theirs, team.api) == "welcome"
    assert theirs.sh("echo more >> ~/file; cat ~/file /data/file").stdout == "kept\nmore\nkept\n"
    assert second.sees(instance)["secrets"][0]["state"] == "suspended"


def test_a_failed_start_is_told_to_its_person_alone(team):
    script = 'echo "$KEY is no private"-word >&2; exit 3'
    instance = team.create({"type": "command", "command": "sh", "args": ["-c", script],
                            "environment": {"KEY": "${user_secret:KEY}"}})
    team.first.give(instance, "wrong-value")
    error = wait_for(lambda: team.first.sees(instance).get("own_error"), "the failure")
    assert "private-word" in error and "wrong-value" not in error
    assert "private-word" not in json.dumps([instance.get(), team.second.sees(instance)])
    assert instance.status() == "running"
    wait_for(lambda: team.first.sees(instance)["own_state"] == "sleeping", "it to be left alone")


@pytest.mark.parametrize("body, status, text", [
    ({}, 400, "the body must be"),
    ({"value": 7}, 400, "the body must be"),
    ({"value": ""}, 400, "1 to 16384 bytes"),
    ({"value": "two\nlines of it"}, 400, "one line"),
    ({"value": "long enough", "hosts": ["elsewhere.test"]}, 400, "may have only"),
    ({"agree": True}, 400, "send its value"),
])
def test_a_bad_value_is_refused_and_leaves_nothing(daemon, team, body, status, text):
    instance = team.asking()
    assert text in team.first.api.put(f"/me/secrets/{instance.id}/KEY", body, expect=status).text
    team.first.give(instance, new_key(), name="OTHER", expect=404)
    Person(daemon, "outsider").give(instance, new_key(), expect=404)
    assert homes(daemon) == []
