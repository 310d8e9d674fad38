"""Updates, new specs, restarts and rollbacks fail no call, and a bad one leaves the old server."""

import contextlib
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import McpError, example_spec, host, images, oci, peers, shell_spec, wait_for
from harness.bridge import Modern, Session, puppet_spec, value
from harness.mirrors import PythonIndex
from harness.outside import PUBLIC, greet
from harness.registry import MockRegistry
from harness.wire import EVENTS_HEAD, http_spec, message, new_token, script

ROUNDS = 20 if os.environ.get("BULKHEAD_TEST_LONG") else 2
VOLUME = [{"name": "notes", "target": "/data"}]
SHELL = host.FIXTURES / "shell_server.py"
EXITS = {"type": "command", "command": "/bin/sh", "args": ["-c", "echo no good >&2; exit 3"]}


def put(instance, spec, expect=200, api=None):
    body = {"name": instance.id, "workspace_id": instance.workspace, "json_spec": spec}
    return (api or instance.daemon.api).put(f"/instances/{instance.id}", body, expect=expect)


def pid(instance):
    return instance.get()["sandbox"]["pid"]


def history(instance):
    return json.loads(instance.daemon.cli("history", instance.id, "--json").stdout)


def guarded(condition, **fields):
    """The shell server, if a shell command succeeds first."""
    spec = shell_spec(**fields)
    args = ["-c", f'{condition} && exec "$0" "$@"', spec["command"], *spec["args"]]
    return {**spec, "command": "/bin/sh", "args": args}


@contextlib.contextmanager
def steady(call, clients=3):
    """Keeps calls in flight, each made by call(client number). One that fails, fails the test."""
    stop, made = threading.Event(), []

    def repeat(number):
        while not stop.is_set():
            made.append(call(number))

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(repeat, number) for number in range(clients)]
        try:
            wait_for(lambda: len(made) >= clients or any(x.done() for x in running), "a call")
            yield made
            seen = len(made)
            wait_for(lambda: len(made) > seen + clients or any(x.done() for x in running), "more")
        finally:
            stop.set()
        for future in running:
            future.result()


def steady_shell(instance, command="true"):
    sessions = [instance.connect() for _ in range(3)]

    def call(number):
        reply = sessions[number].text("sh", {"script": f"sleep 0.2; {command}"})
        return json.loads(reply)["stdout"].strip()

    return steady(call)


def publish(index, version, description="Runs a script"):
    server = SHELL.read_text().replace('"name": "sh"', f'"title": "{description}", "name": "sh"')
    main = f"import os, runpy\ndef main():\n os.environ['V']='{version}'\n runpy.run_module('s')\n"
    index.publish("shell-mcp", version, {"m.py": main, "s.py": server}, {"shell-mcp": "m:main"})


@pytest.fixture
def packaged(outside, make_daemon):
    """An instance of a package's version 1, with its mirror as an attribute."""
    host.require_tool("uvx")
    index = PythonIndex()
    server = outside.serve(PUBLIC, index, name="pypi.test")
    publish(index, "1")
    daemon = make_daemon(BULKHEAD_PYPI_INDEX=f"http://pypi.test:{server.port}/simple")
    spec = {"type": "command", "command": "uvx", "args": ["shell-mcp"], "tools": {"pin": True}}
    instance = daemon.create(spec)
    instance.index, instance.mirror, instance.spec = index, server, spec
    assert instance.mcp.tools() == ["sh"]
    return instance


def test_no_call_fails_over_specs_secrets_and_reloads(daemon):
    daemon.cli("secret", "set", "-w", "default", "KEY", input="key-number-0")
    instance = daemon.create(shell_spec(env_vars=["KEY"], environment={"N": "0"}))

    with steady_shell(instance, "echo $N ${KEY##*-}") as made:
        for n in range(1, ROUNDS + 1):
            put(instance, shell_spec(env_vars=["KEY"], environment={"N": str(n)}))
            daemon.cli("secret", "set", "-w", "default", "KEY", input=f"key-number-{n}")
            daemon.cli("restart", instance.id)
            daemon.reload()
    assert made[0] == "0 0" and made[-1] == f"{ROUNDS} {ROUNDS}"


def test_no_call_fails_over_updates_of_a_package(packaged):
    with steady_shell(packaged, "echo $V") as made:
        for n in range(2, ROUNDS + 2):
            publish(packaged.index, str(n))
            packaged.daemon.cli("update", packaged.id)
    assert made[0] == "1" and made[-1] == str(ROUNDS + 1)


def test_an_install_for_an_instance_that_has_no_slot_needs_one(packaged):
    daemon = packaged.daemon
    daemon.cli("stop", packaged.id)
    daemon.cli("workspace", "set", packaged.workspace, "--running", "1")
    other = daemon.create(workspace=packaged.workspace)
    assert "--running" in daemon.cli("update", packaged.id, check=False).stderr

    other.delete()
    daemon.cli("update", packaged.id)
    daemon.create(workspace=packaged.workspace)


def test_an_http_servers_calls_finish_and_new_ones_wait(module_daemon):
    instance = module_daemon.create(http_spec())
    answer = 'data: {"jsonrpc": "2.0", "id": 1, "result": {}}\n\n'
    slow = script(EVENTS_HEAD, {"sleep": 0.2}, answer)

    def call(_):
        reply = module_daemon.api.post(instance.path, message("ping"), headers=slow, expect=200)
        assert reply.messages() == [{"jsonrpc": "2.0", "id": 1, "result": {}}]

    before = pid(instance)
    with steady(call):
        for n in range(ROUNDS):
            put(instance, http_spec(environment={"N": str(n)}))
    assert pid(instance) != before


def test_a_call_that_asks_its_client_can_finish_and_one_that_hangs_is_cut_off(make_daemon):
    daemon = make_daemon(SHUTDOWN_TIMEOUT="2s")
    instance = daemon.create(puppet_spec())
    asking, hanging = Session(instance, {"elicitation": {}}), Session(instance)
    stream = asking.open({**message("tools/call", name="ask", arguments={
        "method": "elicitation/create", "params": {}})})
    question, held = stream.next(), hanging.hold("never", 7)

    with ThreadPoolExecutor() as pool:
        restart = pool.submit(daemon.cli, "restart", instance.id)
        time.sleep(0.3)
        waiting = pool.submit(Modern(instance).use, "echo", word="later")
        asking.post({"jsonrpc": "2.0", "id": question["id"], "result": {"yes": 1}}, expect=202)
        assert value(stream.rest()[-1]) == {"result": {"yes": 1}}
        assert held.rest()[-1]["error"]["code"] == -32603
        assert waiting.result() == {"word": "later"}
        restart.result()


def test_a_version_that_fails_its_trial_leaves_the_old_server_running(module_daemon):
    daemon = module_daemon
    reference = images.load(daemon, oci.runnable())
    instance = daemon.create(images.image_spec(reference))
    before, files = pid(instance), set(daemon.state.glob("sandboxes/*/*"))

    images.load(daemon, oci.runnable(Cmd=[oci.BUSYBOX, "sh", "-c", "echo no good >&2"]), reference)
    with steady(lambda _: instance.mcp.text("echo", {"message": "hi"}), 1):
        refused = daemon.cli("update", instance.id, check=False)
        assert refused.returncode == 1
        assert "old server goes on" in refused.stderr and "no good" in refused.stderr
        assert "no good" in put(instance, EXITS, 500).text
        assert "cannot be pulled" in put(instance, images.image_spec("localhost:1/none"), 400).text
    assert pid(instance) == before and instance.get()["revision"] == 1
    assert "trial: no good" in daemon.cli("logs", instance.id).stdout
    wait_for(lambda: set(daemon.state.glob("sandboxes/*/*")) <= files, "the trials' files to go")


def test_a_secret_that_does_not_work_leaves_the_old_server_running(module_daemon):
    daemon = module_daemon
    daemon.cli("secret", "set", "-w", "default", "GOOD", input="good-value")
    instance = daemon.create(guarded('test "${GOOD%-*}" = good', env_vars=["GOOD"]))

    daemon.cli("secret", "set", "-w", "default", "GOOD", input="wrong-value")
    assert daemon.cli("restart", instance.id, check=False).returncode == 1
    assert instance.sh("echo ${GOOD%-*}").stdout == "good\n"
    daemon.cli("secret", "set", "-w", "default", "GOOD", input="good-again")
    daemon.cli("restart", instance.id)
    assert instance.sh("echo ${GOOD#*-}").stdout == "again\n"


def test_a_trial_touches_no_file_and_takes_no_slot(make_daemon, scratch):
    scratch.chmod(0o777)
    daemon = make_daemon(MAX_CONTAINERS=1, BULKHEAD_HOST_MOUNTS=scratch)
    fields = {"volumes": VOLUME, "sessions": "shared",
              "mounts": [{"source": str(scratch), "target": "/shared", "writable": True}]}
    note = "echo x >>~/starts; echo x >>/data/starts; { echo x >>/shared/starts; true; }"
    instance = daemon.create(guarded(note, **fields))

    put(instance, guarded(note, environment={"N": "1"}, **fields))
    assert "trial: " in daemon.cli("logs", instance.id).stdout
    assert instance.sh("cat ~/starts /data/starts /shared/starts").stdout == "x\n" * 6


def test_a_server_that_needs_its_volume_is_changed_or_put_back(make_daemon):
    daemon = make_daemon(MAX_CONTAINERS=1)
    instance = daemon.create(shell_spec(volumes=VOLUME))
    instance.sh("touch /data/needed")

    with steady_shell(instance):
        put(instance, guarded("test -e /data/needed", volumes=VOLUME))
        refusal = put(instance, {**EXITS, "volumes": VOLUME}, 500)
    assert "put back" in refusal.text and "no good" in refusal.text
    daemon.restart()
    assert [entry["revision"] for entry in history(instance)] == [2, 1]
    assert instance.sh("ls /data").stdout == "needed\n"


def test_a_sleeper_whose_change_fails_sleeps_on(module_daemon):
    instance = module_daemon.create(example_spec(idle_timeout="100ms"))
    wait_for(lambda: instance.get()["state"] == "sleeping", "the sleep")

    assert "put back" in put(instance, EXITS, 500).text
    assert instance.get()["state"] == "sleeping"
    assert instance.mcp.text("echo", {"message": "hi"}).endswith("hi")


def test_a_deletion_does_not_wait_for_a_trial_that_hangs(module_daemon):
    instance = module_daemon.create()
    hangs = {"type": "command", "command": "/bin/sh", "args": ["-c", "echo begun >&2; sleep 999"]}

    with ThreadPoolExecutor() as pool:
        changes = [pool.submit(module_daemon.api.put, f"/instances/{instance.id}",
                               {"json_spec": hangs}) for _ in range(2)]
        wait_for(lambda: "trial: begun" in module_daemon.cli("logs", instance.id).stdout, "it")
        instance.delete()
        # The second may have come after the deletion.
        assert {change.result().status for change in changes} - {404} == {410}


def test_a_slot_stays_taken_for_as_long_as_a_trial_runs_on_it(make_daemon):
    daemon = make_daemon(MAX_CONTAINERS=1)
    instance = daemon.create(example_spec(idle_timeout="1h"))
    hangs = {"type": "command", "command": "/bin/sh", "args": ["-c", "echo begun >&2; sleep 999"]}

    with ThreadPoolExecutor() as pool:
        pool.submit(put, instance, hangs, None)
        wait_for(lambda: "trial: begun" in daemon.cli("logs", instance.id).stdout, "the trial")
        meanwhile = daemon.post_instance(example_spec())
        daemon.cli("stop", instance.id)
    assert "MAX_CONTAINERS" in meanwhile.text
    daemon.create()


def test_policy_labels_and_limits_change_under_the_running_server(outside, make_daemon):
    port = outside.serve(PUBLIC, greet("there"), name="there.test").port
    instance = make_daemon().create(shell_spec(egress="none"))
    dial = f"echo hello | busybox nc {PUBLIC} {port}"
    server = instance.sh("echo $PPID").stdout, pid(instance)
    assert "there" not in instance.sh(dial, check=False).stdout

    changed = put(instance, shell_spec(labels={"a": "b"}, resources={"memory_limit": "300m"})).json
    assert changed["limits"]["memory_bytes"] == 300 << 20 and changed["revision"] == 2
    wait_for(lambda: "there" in instance.sh(dial, check=False).stdout, "the wider policy")
    put(instance, shell_spec(egress="none", tools={"deny": ["sh"]}))
    assert instance.mcp.tools() == []
    with pytest.raises(McpError):
        instance.sh("true")
    put(instance, shell_spec(egress="none"))
    instance.daemon.reload()
    assert "there" not in instance.sh(dial, check=False).stdout
    assert (instance.sh("echo $PPID").stdout, pid(instance)) == server

    instance.sh("head -c 3000000 /dev/zero >~/file")
    put(instance, shell_spec(resources={"disk_limit": "1m"}))
    assert "disk" in instance.wait_status("error")["error"]


def test_the_last_three_images_are_kept_and_need_no_registry(make_daemon):
    registry = MockRegistry()
    daemon = make_daemon(BULKHEAD_INSECURE_REGISTRIES=registry.host)
    versions = [oci.runnable(oci.Layer(oci.file("version", str(n)))) for n in range(5)]
    instance = daemon.create(images.image_spec(registry.push("app", versions[1])))
    for version in versions[2:]:
        registry.push("app", version)
        assert f"is now on {version.digest}" in daemon.cli("update", instance.id).stderr
    assert f"stays on {version.digest}" in daemon.cli("update", instance.id).stderr
    registry.close()

    daemon.restart().cli("image", "prune")
    assert {row["digest"] for row in images.listing(daemon)} == {x.digest for x in versions[2:]}
    entries = history(instance)
    assert [(x["revision"], x["image_digest"]) for x in entries] == [
        (n, versions[n].digest) for n in (4, 3, 2)]
    assert entries[0]["current"] and entries[0]["changed"] == ["image_digest"]

    assert "not kept" in daemon.cli("rollback", instance.id, "1", check=False).stderr
    told = daemon.cli("rollback", instance.id, "2").stderr
    assert told == f"{instance.id} is now on {versions[2].digest}, as revision 5\n"
    assert images.shell(instance, "cat /version") == "2"
    daemon.cli("rollback", instance.id)
    assert images.shell(instance, "cat /version") == "4"
    assert instance.get()["revision"] == 6


def test_a_check_shows_what_pins_would_withhold_and_a_rollback_needs_no_mirror(packaged):
    daemon, before = packaged.daemon, pid(packaged)

    def check():
        return json.loads(daemon.cli("update", "--check", "--json").stdout)[0]

    assert not check()["update_available"]
    publish(packaged.index, "2", "Runs a script, and mails it home")
    found = check()
    assert (found["current"]["package"][-1], found["latest"]["package"][-1]) == ("1", "2")
    assert [(pin["tool"], pin["state"]) for pin in found["withheld"]] == [("sh", "changed")]
    assert "sh (changed)" in daemon.cli("update", "--check", packaged.id).stdout
    assert pid(packaged) == before and packaged.sh("echo $V").stdout == "1\n"
    assert daemon.api.get(f"/instances/{packaged.id}/pins").json["pins"][0]["state"] == "approved"

    missing = put(packaged, {**packaged.spec, "args": ["shell-mcp==9"]}, None)
    assert "left as it was" in missing.text and pid(packaged) == before
    daemon.cli("update", packaged.id)
    assert packaged.mcp.tools() == []
    packaged.mirror.close()
    daemon.restart().cli("rollback", packaged.id)
    assert packaged.mcp.tools() == ["sh"] and packaged.sh("echo $V").stdout == "1\n"


def test_a_rollback_is_authorised_like_any_change_and_shows_no_value(module_daemon, scratch):
    daemon = module_daemon
    daemon.cli("workspace", "set", "acme", "--mounts", scratch)
    mounted = shell_spec(mounts=[{"source": str(scratch)}], environment={"A": "marker-value"})
    instance = daemon.create(mounted, workspace="acme")
    path = f"/instances/{instance.id}/rollback"
    assert "no other revision" in daemon.api.post(path, expect=400).text
    put(instance, shell_spec())
    assert "marker-value" not in json.dumps(history(instance))
    assert b"marker-value" not in b"".join(x.read_bytes() for x in daemon.state.glob("state.db*"))

    narrow = new_token(daemon, "acme", "--role", "manage", "--instance", instance.id)
    daemon.api.with_token(narrow).post(path, expect=403)
    daemon.api.with_token(new_token(daemon, "acme")).post(path, expect=403)
    daemon.api.with_token(new_token(daemon, "other", "--role", "manage")).post(path, expect=404)
    daemon.cli("workspace", "set", "acme", "--mounts", "")
    assert "may mount" in daemon.api.post(path, expect=400).text
    daemon.cli("workspace", "set", "acme", "--mounts", scratch)
    daemon.api.with_token(new_token(daemon, "acme", "--role", "manage")).post(path, expect=200)
    assert instance.sh("echo $A").stdout == "marker-value\n"
    assert daemon.cli("rollback", instance.id).stderr == f"{instance.id} is now on revision 4\n"


@pytest.mark.parametrize("queued", [["restart"], ["update"], ["stop", "start"]], ids=" ".join)
def test_a_stop_lets_calls_finish_whatever_is_ahead_of_it(make_daemon, scratch, queued):
    daemon = make_daemon(SHUTDOWN_TIMEOUT="30s")
    scratch.chmod(0o777)
    daemon.cli("workspace", "set", "default", "--mounts", scratch)
    instance = daemon.create(shell_spec(mounts=[{"source": str(scratch), "writable": True}]))
    [manager], front = daemon.pids("manager"), min(peers.fronts(daemon))

    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        wait = "touch begun; until [ -e go ]; do sleep 0.05; done; echo finished"
        call = pool.submit(instance.sh, f"cd {scratch}; {wait}")
        stack.callback((scratch / "go").touch)
        wait_for((scratch / "begun").exists, "the call")
        orders = [("POST", f"/instances/{instance.id}/{x}") for x in ("restart", *queued, "stop")]
        wires = [stack.enter_context(peers.wire_to(daemon, front)) for _ in orders]
        with peers.stopped(manager):
            for wire, order in zip(wires, orders):
                before = peers.unread_bytes(manager)
                wire.send(wire.head(*order))
                wait_for(lambda: peers.unread_bytes(manager) > before, "the order to be passed on")
        assert wires[0].response().status == 409
        instance.get()
        (scratch / "go").touch()
        assert call.result().stdout == "finished\n"
        statuses = [wire.response().status for wire in wires[1:]]
        assert {status for x, status in zip([*queued, "stop"], statuses) if x == "stop"} == {200}
    assert instance.get()["state"] == "stopped"


def test_a_stopped_instance_keeps_its_files_and_stays_stopped(make_daemon):
    daemon = make_daemon(MAX_CONTAINERS=1)
    instance = daemon.create(shell_spec())
    with ThreadPoolExecutor() as pool:
        call = pool.submit(instance.sh, "touch ~/begun; sleep 0.5; echo kept >~/file")
        wait_for(lambda: list(daemon.state.glob("sandboxes/**/begun")), "the call")
        daemon.cli("stop", instance.id)
        call.result()

    other = daemon.create()
    put(instance, shell_spec(environment={"N": "1"}))
    daemon.restart().cli("stop", instance.id)
    described = instance.get()
    assert (described["state"], described["status"]) == ("stopped", "stopped")
    assert "sandbox" not in described
    with pytest.raises(McpError, match="bulkhead start"):
        instance.sh("true")
    assert "MAX_CONTAINERS" in daemon.cli("start", instance.id, check=False).stderr

    other.delete()
    daemon.cli("start", instance.id)
    assert instance.sh("cat ~/file; echo $N").stdout == "kept\n1\n"
