"""A policy holds whichever way its spec comes in."""

import json

import pytest

from harness import Instance
from harness.agentarea import new_id, wait_state
from harness.outside import PUBLIC, greet


@pytest.mark.parametrize("egress, reaches", [([], False), (["public"], True)])
def test_egress(outside, dial, make_daemon, redis, postgres, scratch, egress, reaches):
    port = outside.serve(PUBLIC, greet("mock")).port
    spec, from_table = dial.spec(egress=egress), new_id()
    postgres.put_instance(from_table, spec)
    daemon = make_daemon(BULKHEAD_HOST_MOUNTS=dial.directory, REDIS_URL=redis.url,
                         DATABASE_URL=postgres.url)
    daemon.create(spec, id="request")
    (scratch / "servers.json").write_text(json.dumps({"name": "file", "json_spec": spec}))
    daemon.cli("up", scratch / "servers.json")
    from_event = new_id()
    postgres.put_instance(from_event, spec, status="created")
    redis.created(from_event, spec)

    for name in ("request", "file", from_event, from_table):
        wait_state(daemon, name, "running")
        assert (dial(Instance(daemon, name, None, None), PUBLIC, port) == "mock") == reaches, name
