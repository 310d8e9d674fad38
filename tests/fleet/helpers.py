"""What several files of this lane do with a fleet."""

import contextlib
import json
import os
import threading

from harness import McpError, shell_spec


def with_volume(**fields):
    return shell_spec(volumes=[{"name": "data", "target": "/data"}], **fields)


def make_token(member, workspace, role="call"):
    return member.api.post("/tokens", {"workspace_id": workspace, "role": role}, expect=201).json


def echo(session):
    assert "hello" in session.text("echo", {"message": "hello"})


def sh(session, script):
    reply = json.loads(session.text("sh", {"script": script}))
    assert reply["returncode"] == 0, reply
    return reply["stdout"]


def refusal(member, instance_id, token=None):
    """Why a call through that host fails, or None."""
    try:
        session = member.connect(instance_id, token)
        session.call(*(("sh", {"script": ""}) if "sh" in session.tools() else ("whoami",)))
        session.close()
    except McpError as error:
        return error
    return None


def host_of(fleet, workspace):
    """As Postgres has it, whichever hosts are up."""
    return fleet.database.value(
        f"SELECT host FROM bulkhead.placements WHERE workspace = '{workspace}'")


def servers(member):
    """How many sandboxes it has."""
    namespaces = set()
    for pid in member.pids("bulkhead-init"):
        with contextlib.suppress(OSError):
            namespaces.add(os.readlink(f"/proc/{pid}/ns/pid"))
    return len(namespaces)


@contextlib.contextmanager
def steady(*calls):
    """Repeats each call on a thread of its own. None may fail. Gives their counts so far."""
    counts, failures, over = [0] * len(calls), [], threading.Event()

    def repeat(index):
        while not over.wait(0.01):
            try:
                calls[index]()
            except Exception as error:
                failures.append(error)
            counts[index] += 1

    threads = [threading.Thread(target=repeat, args=(index,)) for index in range(len(calls))]
    for thread in threads:
        thread.start()
    try:
        yield counts
    finally:
        over.set()
        for thread in threads:
            thread.join()
    assert not failures, f"{len(failures)} of {sum(counts)} calls failed: {failures[:3]}"
    assert all(counts)
