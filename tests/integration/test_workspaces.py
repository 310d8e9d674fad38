"""Workspaces and tokens: grants, quotas, removal, and what survives a crash."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import McpError, shell_spec, wait_for
from harness.agentarea import wait_state
from harness.host import tree

VOLUME = [{"name": "data", "target": "/data"}]


def new_token(daemon, workspace, **members):
    return daemon.api.post("/tokens", {"workspace_id": workspace, **members}, expect=201).json


def test_grants_are_merged_checked_and_kept(daemon, scratch):
    def put(expect=200, **grants):
        return daemon.api.put("/workspaces/auth0%7C7", grants, expect=expect).json

    put(memory="2g", cpus=1.5, egress=["public", "db.test:5432"], pids=100)
    put(host_ports=[5432, "5432", 6379], mounts=[f"{scratch}//"], instances=3, pids=None)
    for name, value in [
        ("memory", "2x"), ("memory", 512), ("cpus", "lots"), ("instances", 0), ("egress", "a b"),
        ("host_ports", [0]), ("host_ports", [daemon.port]), ("mounts", ["relative"]),
        ("mounts", [str(daemon.state)]), ("mounts", ["/"]), ("mounts", [f"{scratch}/missing"]),
        ("memroy", "1g"),
    ]:
        assert name in put(expect=400, pids=1, **{name: value})["message"]

    daemon.kill()
    workspace = daemon.start().api.get("/workspaces/auth0%7C7", expect=200).json
    assert workspace.items() >= {
        "id": "auth0|7", "memory": "2g", "cpus": "1.5", "pids": None, "instances": 3,
        "egress": "public,db.test:5432", "host_ports": [5432, 6379], "mounts": [str(scratch)],
    }.items()

    for bad in ("a%20b", "~a", "a%0Ab", "x" * 129):
        daemon.api.put(f"/workspaces/{bad}", {}, expect=400)
    assert daemon.api.get("/workspaces").json["total"] == 1


def test_concurrent_creations_cannot_pass_a_quota_together(daemon):
    daemon.api.put("/workspaces/w", {"instances": 3}, expect=200)
    with ThreadPoolExecutor(12) as pool:
        replies = pool.map(lambda n: daemon.post_instance(id=f"i{n}", workspace="w"), range(12))
    assert sorted(reply.status for reply in replies) == [201] * 3 + [400] * 9
    daemon.create(workspace="another")


def furnish(daemon, workspace):
    daemon.api.put(f"/workspaces/{workspace}/secrets/KEY", {"value": "v"}, expect=200)
    instance = daemon.create(shell_spec(volumes=VOLUME), workspace=workspace)
    instance.sh(f"touch /data/of-{workspace} ~/of-{workspace}")
    return instance, new_token(daemon, workspace)["token"]


def assert_gone(daemon, workspace, instance, token):
    wait_for(lambda: daemon.api.get(f"/workspaces/{workspace}").status == 404, "the removal")
    daemon.api.get(f"/instances/{instance.id}", expect=404)
    daemon.api.with_token(token).get(instance.path, expect=401)
    assert daemon.api.get(f"/secrets?workspace_id={workspace}").json["total"] == 0
    wait_for(lambda: f"of-{workspace}" not in {path.name for path in tree(daemon.state)},
             "its files to go")


def test_removing_a_workspace_removes_all_of_it_and_only_it(daemon):
    doomed, token = furnish(daemon, "doomed")
    neighbour, neighbours_token = furnish(daemon, "neighbour")
    uid = daemon.api.get("/workspaces/doomed").json["uid"]
    daemon.api.delete("/workspaces/doomed", expect=200)
    assert_gone(daemon, "doomed", doomed, token)
    daemon.api.delete("/workspaces/doomed", expect=404)

    heir = daemon.create(shell_spec(volumes=VOLUME), workspace="heir")
    assert daemon.api.get("/workspaces/heir").json["uid"] == uid
    assert heir.sh("ls /data").stdout == ""
    daemon.restart()
    assert_gone(daemon, "doomed", doomed, token)
    assert neighbour.connect(neighbours_token).tools() == ["sh"]
    assert neighbour.sh("ls /data").stdout == "of-neighbour\n"


def test_a_removal_that_a_crash_interrupts_is_finished(make_daemon):
    daemon = make_daemon(SHUTDOWN_TIMEOUT="1h")
    instance, token = furnish(daemon, "w")
    spec = shell_spec()
    spec.update(command="sh", args=["-c", 'trap "" TERM; "$@"; sleep 3600', "sh", spec["command"],
                                    *spec["args"]])
    stubborn = daemon.create(spec, workspace="w")

    with ThreadPoolExecutor() as pool:
        pool.submit(daemon.api.delete, "/workspaces/w")
        wait_state(daemon, stubborn.id, "stopping")
        assert "being removed" in daemon.post_instance(workspace="w").text
        daemon.kill()
    assert_gone(daemon.start(), "w", instance, token)


def test_volumes_that_outlive_the_database_go_to_nobody(daemon):
    furnish(daemon, "old")
    daemon.stop()
    for path in daemon.state.glob("state.db*"):
        path.unlink()
    newcomer = daemon.start().create(shell_spec(volumes=VOLUME), workspace="new")
    assert newcomer.sh("ls /data").stdout == ""
    assert list(daemon.state.glob("volumes/*/data/of-old"))
    assert "belongs to no workspace" in daemon.log()


def test_an_instance_token_reaches_its_members_only(daemon):
    member = daemon.create(name="Team Notes", workspace="w")
    outsider = daemon.create(workspace="w")
    foreign = daemon.create(workspace="other")
    made = new_token(daemon, "w", name="skill", instances=["team-notes", foreign.id])
    assert made["instances"] == [member.id, foreign.id] and len(made["warnings"]) == 1

    daemon.kill()
    daemon.start()
    assert "echo" in member.connect(made["token"]).tools()
    for instance in (outsider, foreign):
        with pytest.raises(McpError) as refusal:
            instance.connect(made["token"])
        assert refusal.value.status == 404

    stored = b"".join(path.read_bytes() for path in daemon.state.glob("state.db*"))
    assert made["id"].encode() in stored and made["token"].encode() not in stored
    assert made["token"] not in daemon.api.get("/tokens").text + daemon.log()

    daemon.api.delete("/tokens/skill", expect=200)
    daemon.api.with_token(made["token"]).get(member.path, expect=401)
    daemon.restart().api.with_token(made["token"]).get(member.path, expect=401)


def test_a_mistake_never_gives_a_wider_token(module_daemon):
    for members in ({"instances": []}, {"instance": ["i"]}, {"instances": "i"}, {"instances": [1]},
                    {"role": "admin"}, {"role": 1}, {"workspace_id": None}):
        module_daemon.api.post("/tokens", {"workspace_id": "w", **members}, expect=400)
    assert module_daemon.api.get("/tokens").json["total"] == 0
    assert new_token(module_daemon, "w")["role"] == "call"


def test_a_token_is_revoked_by_its_secret(daemon):
    leaked = new_token(daemon, "w")
    stranger = daemon.api.with_token(new_token(daemon, "other", role="manage")["token"])
    stranger.delete(f"/tokens/{leaked['token']}", expect=404)
    daemon.api.delete(f"/tokens/{daemon.token}", expect=404)

    assert leaked["token"] not in daemon.cli("token", "revoke", leaked["token"]).stderr
    daemon.api.with_token(leaked["token"]).get("/instances", expect=401)
    assert leaked["token"] not in daemon.log() + daemon.api.get("/audit", expect=200).text


def test_the_admin_token_file_is_made_kept_and_replaced(make_daemon):
    daemon = make_daemon(BULKHEAD_ADMIN_TOKEN=None)
    path = daemon.state / "admin.token"
    first = daemon.api.with_token(path.read_text().strip())
    assert path.stat().st_mode & 0o777 == 0o600
    daemon.reload()
    first.get("/instances", expect=200)

    path.unlink()
    daemon.reload()
    first.get("/instances", expect=401)
    daemon.api.with_token(path.read_text().strip()).get("/instances", expect=200)
