"""The fleet of these tests, for a person to try. scripts/fleet prepares the machine for it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

from harness import host
from harness.fleet import NOMAD, Fleet

WELCOME = """\
Hosts a, b and c serve at {urls}, with the token $ADMIN_TOKEN.
Commands go to the host of $BULKHEAD_SOCKET: $SOCKET_A, $SOCKET_B or $SOCKET_C. Try:

    bulkhead fleet ls -a
    bulkhead call hello whoami
    nomad node status
    nomad node drain -enable -yes NODE_ID
    power off b; power on b         # also: postgres, nomad
    power log b                     # what its daemon has said

To add a cell:

    bulkhead fleet init $FLEET_DIRECTORY --cell c4
    nomad var put @$FLEET_DIRECTORY/cell-c4.nv.json
    bulkhead fleet job --socket '${{meta.socket}}' | nomad job run -

Leaving this shell removes it all."""

POWER = """\
#!/usr/bin/python3
import socket, sys
with socket.socket(socket.AF_UNIX) as wire:
    wire.connect({path!r})
    wire.sendall(" ".join(sys.argv[1:]).encode() + b"\\n")
    reply = wire.makefile()
    if reply.readline() != "ok\\n":
        sys.exit("power: " + reply.read())
    print(reply.read(), end="")
"""


def list_actions(fleet):
    database = fleet.database
    actions = {"off postgres": lambda: database.process.running() and database.kill(),
               "on postgres": database.start,
               "off nomad": fleet.server.kill, "on nomad": fleet.server.start}
    for member in fleet.hosts:
        actions |= {f"off {member.name}": member.power_off, f"on {member.name}": member.power_on,
                    f"log {member.name}": member.log}
    return actions


def answer(actions, words):
    """A line that says whether it worked, then what to print."""
    if words not in actions:
        return f"failed\nchoose one of: {', '.join(actions)}"
    try:
        outcome = actions[words]()
    except (AssertionError, OSError) as error:
        return f"failed\n{error}"
    return "ok\n" + (outcome if isinstance(outcome, str) else "")


def serve_power(fleet, listener, child):
    """On this thread, since what a thread starts ends with it."""
    actions = list_actions(fleet)
    listener.settimeout(0.1)
    while child.poll() is None:
        # Ctrl-C ends a `power` that is still waiting for its answer.
        with contextlib.suppress(TimeoutError, ConnectionError), listener.accept()[0] as wire:
            wire.sendall(answer(actions, wire.makefile().readline().strip()).encode())
    return child.returncode


def play(fleet, argv):
    fleet.start().start_nomad()
    fleet.a.create(id="hello", workspace="acme")
    tools = fleet.directory / "bin"
    tools.mkdir(0o700)
    (tools / "power").write_text(POWER.format(path=str(tools / ".socket")))
    (tools / "power").chmod(0o700)
    env = {
        **os.environ, **fleet.nomad_env(),
        **{f"SOCKET_{member.name.upper()}": str(member.socket) for member in fleet.hosts},
        "PATH": f"{tools}:{host.BULKHEAD.parent}:{NOMAD.parent}:{os.environ['PATH']}",
        "PS1": "fleet# ",
        "ADMIN_TOKEN": fleet.token,
        "BULKHEAD_SOCKET": str(fleet.a.socket),
        "BULKHEAD_FLEET_DATABASE_URL": fleet.database.url,
        "FLEET_DIRECTORY": str(fleet.keys),
    }
    if not argv:
        print(WELCOME.format(urls=", ".join(member.url for member in fleet.hosts)), file=sys.stderr)
    with socket.create_server(str(tools / ".socket"), family=socket.AF_UNIX) as listener:
        try:
            child = subprocess.Popen(argv or ["bash", "--norc"], env=env)
        except OSError as error:
            sys.exit(f"error: cannot run {error.filename}: {error.strerror}")
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return serve_power(fleet, listener, child)


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    # The harness prints each program's stderr as it closes it.
    with open(os.devnull, "w") as null, contextlib.redirect_stdout(null), host.isolate(), \
            contextlib.closing(Fleet()) as fleet:
        sys.exit(play(fleet, sys.argv[1:]))
