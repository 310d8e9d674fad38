"""The static probe, and what the host sees of a daemon's processes."""

import os
from pathlib import Path

from . import host

PROBE = host.PREFIX / "fixtures/probe"


def parse_report(text):
    """The probe's lines as a dict. Those of /proc/self/status lose their colon."""
    rows = (line.split(None, 1) + [""] for line in text.splitlines())
    return {row[0].rstrip(":"): " ".join(row[1].split()) for row in rows}


def status_of(pid):
    """/proc/PID/status as a dict, or None if the process has gone."""
    try:
        return parse_report(Path(f"/proc/{pid}/status").read_text())
    except (FileNotFoundError, ProcessLookupError):
        return None


def named(daemon, name):
    """The pids of the daemon's processes that have this name, such as "bulkhead-init"."""
    return [pid for pid in daemon.pids() if (status_of(pid) or {}).get("Name") == name]


def fd_count(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))
