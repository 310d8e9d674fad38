"""Runs the benchmarks. scripts/bench installs and builds what they need, then calls this."""

import argparse
import contextlib
import io
import resource
import sys

import broker
import doze
import fleet
import launches
import neighbour
import one_url
import personal
import release
import report
import scale
import servers
import sign_in
import soak
import throughput
from harness import host

# The tables of docs/performance.md, and the benchmarks of each.
TABLES = {
    "servers": {
        "newcomer": servers.newcomer,
        "idle-clients": servers.idle_clients,
        "wake": servers.wake,
        "npx": servers.npx,
    },
    "guest": {
        "doze": doze.doze,
    },
    "people": {
        "jwt": sign_in.calls,
        "one-url-calls": one_url.calls,
        "one-url-lists": one_url.lists,
    },
    "personal": {
        "personal": personal.crowd,
    },
    "launches": {
        "launch": launches.launch,
        "teardown": launches.teardown,
        "scale": scale.scale,
    },
    "neighbours": {
        "neighbour": neighbour.calls,
        "neighbour-wake": neighbour.wakes,
    },
    "fleet": {
        "fleet-calls": fleet.calls,
        "fleet-calls-apart": fleet.calls_apart,
        "fleet-wakes": fleet.wakes,
        "fleet-launch": fleet.launch,
        "fleet-loss": fleet.loss,
        "fleet-take-up": fleet.take_up,
        "fleet-neighbours": fleet.neighbours,
        "fleet-costs": fleet.costs,
    },
    "release": {
        "release-calls": release.calls,
        "release-launch": release.launch,
    },
    "memory": {
        "instance-memory": scale.memory,
        "workspace-memory": release.memory,
    },
    "peers": {
        "bridge": throughput.bridge,
        "proxy": throughput.proxy,
        "gateway": throughput.gateway,
        "broker": broker.requests,
        "broker-bystander": broker.bystander,
        "import": launches.import_image,
    },
}


def run_quietly(benchmark):
    """The harness prints each program's stderr, which is of use only after a failure."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            return list(benchmark())
        except Exception:
            print(output.getvalue(), file=sys.stderr)
            raise


def run_table(table, names, write):
    results, busy_shares = [], [report.busy_share()]
    print(report.HEADER, flush=True)
    for name in names:
        for result in run_quietly(TABLES[table][name]):
            results.append(result)
            print(report.row(result), flush=True)
        busy_shares.append(report.busy_share())
    footnote = report.conditions(table, busy_shares)
    print("", footnote, "", sep="\n", flush=True)
    if write:
        report.rewrite_page(host.SOURCE / "docs/performance.md", table, results, footnote)


def parse_arguments():
    """Returns the options, and the chosen benchmarks of each table that has any."""
    known = "; ".join(f"{table}: {', '.join(names)}" for table, names in TABLES.items())
    parser = argparse.ArgumentParser(prog="scripts/bench")
    parser.add_argument("names", nargs="*", metavar="NAME",
                        help=f"a table, or one of its benchmarks. {known}")
    parser.add_argument("--write", action="store_true",
                        help="put the tables in docs/performance.md")
    parser.add_argument("--soak", type=float, metavar="MINUTES",
                        help="instead, run a mixed load and check that memory and fds stay flat")
    parser.add_argument("--list-tables", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()

    wanted = set(args.names or TABLES)
    if unknown := wanted.difference(TABLES, *TABLES.values()):
        parser.error(f"no benchmark {', '.join(unknown)}; there are {known}")
    if args.write and wanted - set(TABLES):
        parser.error("--write takes only tables: each holds one whole run")
    chosen = {table: [name for name in names if wanted & {table, name}]
              for table, names in TABLES.items()}
    return args, {table: names for table, names in chosen.items() if names and not args.soak}


def main():
    args, chosen = parse_arguments()
    if args.list_tables:  # so that scripts/bench installs only what they need
        print(*chosen)
        return

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with host.isolate():
        if args.soak:
            sys.exit(soak.run(args.soak))
        for table, names in chosen.items():
            run_table(table, names, args.write)


if __name__ == "__main__":
    main()
