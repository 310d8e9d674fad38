"""Runs the benchmarks. scripts/bench installs and builds what they need, then calls this."""

import argparse
import contextlib
import io
import resource
import sys

import launches
import report
import scale
import soak
import throughput
from harness import host

BENCHMARKS = {
    "launch": launches.launch,
    "npx": launches.npx,
    "bridge": throughput.bridge,
    "proxy": throughput.proxy,
    "gateway": throughput.gateway,
    "import": launches.import_image,
    "memory": scale.memory,
    "teardown": launches.teardown,
    "scale": scale.scale,
}


def run_quietly(benchmark):
    """The harness prints each program's stderr, which is of use only after a failure."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            return list(benchmark())
        except Exception:
            print(output.getvalue(), file=sys.stderr)
            raise


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--write", action="store_true",
                        help="run them all, and put the results in docs/performance.md")
    parser.add_argument("--soak", type=float, metavar="MINUTES",
                        help="instead, run a mixed load and check that memory and fds stay flat")
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"no benchmark {', '.join(unknown)}; there are {', '.join(BENCHMARKS)}")
    if args.write and args.names:
        parser.error("--write takes no names: the page holds one whole run")

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    results = []
    with host.isolate():
        if args.soak:
            sys.exit(soak.run(args.soak))
        print(report.conditions(), "", report.HEADER, sep="\n", flush=True)
        for name in args.names or BENCHMARKS:
            for result in run_quietly(BENCHMARKS[name]):
                results.append(result)
                print(report.row(result), flush=True)
        if args.write:
            report.rewrite_page(host.SOURCE / "docs/performance.md", results)


if __name__ == "__main__":
    main()
