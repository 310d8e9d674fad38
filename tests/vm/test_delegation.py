"""Finding a delegated cgroup, and what happens where there is only part of one, or none."""

import json
import types
from pathlib import Path

import pytest

from harness import BULKHEAD, EXAMPLE, Process, bulkhead, cgroups, example_spec, run, shell_spec
from harness import user, wait_for
from harness.cgroups import Cgroup
from harness.process import as_user


@pytest.fixture
def make_cgroup():
    made = []

    def make(**options):
        made.append(Cgroup(**options))
        return made[-1]

    yield make
    for cgroup in made:
        cgroup.remove()


def without_cpu():
    return Cgroup(controllers=("memory", "pids"))


def subtrees(cgroup):
    return sorted(cgroup.path.glob("sandboxes.*"))


def run_example(cgroup, *options, **process_options):
    """`bulkhead run --stdio` on a closed stdin: it starts the server, which then exits."""
    argv = ("run", "--stdio", *options, "--", EXAMPLE)
    return bulkhead(*argv, cgroup=cgroup, check=False, **process_options)


def test_a_missing_controller_is_refused_by_name(make_daemon):
    said = make_daemon(start=False, cgroup=without_cpu, BULKHEAD_LIMITS=None).refusal()
    assert "cannot enforce cpu limits" in said
    assert "Delegate=cpu memory pids" in said and "BULKHEAD_LIMITS=best-effort" in said


def test_a_cgroup_that_is_not_ours_is_refused(make_daemon):
    daemon = make_daemon(start=False, cgroup=lambda: Cgroup(delegate=False), BULKHEAD_LIMITS=None)
    said = daemon.refusal()
    assert "is not delegated to this account" in said and "Delegate=cpu memory pids" in said


def test_a_read_only_tree_is_refused_by_name(make_daemon):
    script = f'mount -o remount,bind,ro {cgroups.mount_point()} && exec "$@"'
    wrapper = ["unshare", "--mount", "sh", "-c", script, "-", *as_user([])]
    daemon = make_daemon(start=False, root=True, wrapper=wrapper, BULKHEAD_LIMITS=None)
    assert "ProtectControlGroups=" in daemon.refusal()


def test_best_effort_enforces_what_it_can_and_names_the_rest(make_daemon):
    daemon = make_daemon(cgroup=without_cpu, BULKHEAD_LIMITS="best-effort")
    assert "no controller for cpu" in daemon.log()

    spec = example_spec(resources={"cpu_limit": "0.5", "memory_limit": "48m"})
    verdict = daemon.api.post("/containers/validate", {
        "instance_id": "x", "name": "x", "json_spec": spec,
    }, expect=200).json
    assert [warning for warning in verdict["warnings"] if "cpu" in warning]

    instance = daemon.create(spec)
    inspected = json.loads(daemon.cli("inspect", instance.id).stdout)
    assert inspected["limits"]["not_enforced"] == ["cpu"]
    limits = daemon.process.cgroup.path.glob("sandboxes.*/*/*/memory.max")
    assert f"{48 << 20}\n" in [path.read_text() for path in limits]


def test_doctor_names_the_missing_controller(make_cgroup):
    partial = bulkhead("doctor", cgroup=make_cgroup(controllers=("memory", "pids")), check=False)
    assert partial.returncode == 1
    assert "no controller for cpu" in partial.stdout and "Delegate=" in partial.stdout
    assert "memory, cpu and pids" in bulkhead("doctor", cgroup=make_cgroup()).stdout


def test_run_refuses_only_a_limit_that_was_asked_for(make_cgroup):
    cgroup = make_cgroup(controllers=("memory", "pids"))
    refused = run_example(cgroup, "--cpus", "0.5")
    assert refused.returncode == 1 and "cannot enforce cpu limits" in refused.stderr
    assert run_example(cgroup, "--memory", "64m").returncode == 0

    # The second run could enter the cgroup only because the first left it as it was found.
    assert cgroup.children() == []


def test_root_delegates_a_cgroup_before_it_drops_privileges(make_cgroup):
    result = run_example(make_cgroup(delegate=False), "--memory", "64m", "--cpus", "1", root=True)
    assert result.returncode == 0, result.stderr


def test_root_without_systemd_keeps_one_cgroup_for_the_account():
    if Path("/run/systemd/system").exists():
        pytest.skip("systemd makes a scope instead; the package lane tests that")
    standing = cgroups.mount_point() / f"bulkhead-{user().pw_uid}"
    # The shell stays, so the cgroup is not the command's alone.
    script = f"{BULKHEAD} run --user {user().pw_name} --stdio --memory 64m -- {EXAMPLE}; exit $?"
    with Process(["sh", "-c", script], root=True, cgroup=Cgroup(delegate=False)) as shell:
        assert shell.wait() == 0
    assert standing.stat().st_uid == user().pw_uid
    assert (standing / "memory.max").stat().st_uid == 0
    (standing / "supervisor").rmdir()
    standing.rmdir()


def test_a_tenant_cannot_take_every_pid(make_daemon):
    def small_host():
        cgroup = Cgroup()
        (cgroup.path / "pids.max").write_text("160")
        return cgroup

    daemon = make_daemon(cgroup=small_host, BULKHEAD_LIMITS="enforce")
    greedy = daemon.create(shell_spec(resources={"pids_limit": 100000}), workspace="greedy")
    # Children that wait on a pipe cost no exec, which is slow under emulation.
    hoard = "for i in $(seq {}); do (read x </tmp/pipe) >/dev/null 2>&1 & done"
    greedy.sh("mkfifo /tmp/pipe; " + hoard.format(40))
    assert "fork" in greedy.sh(hoard.format(60), check=False).stderr
    assert daemon.create(workspace="late").mcp.text("echo", {"message": "room"}) == "room"
    assert (subtrees(daemon.process.cgroup)[0] / "pids.max").read_text() == "140\n"


def test_runs_share_a_shells_cgroup_and_sweep_after_a_dead_one():
    start = f"{BULKHEAD} run --listen 127.0.0.1:0 --memory 64m --json -- {EXAMPLE}"
    shell = Process(["sh", "-c", f"{start} & {start} & wait"])
    shell.wait_until(lambda: shell.stdout().count('"url"') == 2, "both runs")
    living = subtrees(shell.cgroup)
    assert len(living) == 2

    dead = shell.cgroup.path / "sandboxes.dead"
    run(["mkdir", "-p", dead / "w0/orphan"])
    orphan = Process(["sleep", "3600"])
    orphan.wait_until(lambda: orphan.pid in orphan.cgroup.pids(), "its cgroup")
    (dead / "w0/orphan/cgroup.procs").write_text(str(orphan.pid))

    leaf = types.SimpleNamespace(path=shell.cgroup.path / "supervisor")
    assert run_example(leaf, "--memory", "64m").returncode == 0
    wait_for(lambda: not orphan.running())
    assert subtrees(shell.cgroup) == living
