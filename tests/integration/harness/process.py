"""Running programs as the test user, with their output kept and searched for sanitizer reports."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from . import host
from .cgroups import Cgroup
from .wait import TIMEOUT, wait_for

SANITIZER_REPORT = re.compile(
    r"(ERROR|SUMMARY): \w+Sanitizer|Sanitizer has encountered a fatal error|: runtime error: "
)
SHOWN_BYTES = 20_000

scopes = []


def environment(overrides=None):
    """A small, fixed environment. A value of None removes the variable."""
    home = host.TMP / "home"
    home.mkdir(exist_ok=True)
    merged = {
        "PATH": f"{host.PREFIX}/bin:{host.TOOLS}:/usr/local/bin:/usr/bin:/bin",
        "HOME": host.give(home),
        "USER": host.USER,
        "LANG": "C.UTF-8",
        "ASAN_OPTIONS": "exitcode=86",
        "UBSAN_OPTIONS": "halt_on_error=1:print_stacktrace=1:exitcode=86",
        **(overrides or {}),
    }
    return {name: str(value) for name, value in merged.items() if value is not None}


def as_user(argv, root=False, cgroup=None):
    """Wraps argv so that it runs as the test user, with the same pid, inside `cgroup`."""
    account = host.user()
    identity = [f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "--clear-groups"]
    argv = ["/usr/bin/setpriv", "--pdeathsig=KILL", *([] if root else identity), "--", *argv]
    if cgroup:
        argv = ["/bin/sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', cgroup.path, *argv]
    return [arg if isinstance(arg, bytes) else str(arg) for arg in argv]


def check_sanitizers(text):
    if match := SANITIZER_REPORT.search(text):
        start = text.rfind("\n", 0, match.start()) + 1
        raise AssertionError("sanitizer report:\n" + text[start:start + SHOWN_BYTES])


def run(argv, env=None, check=True, root=False, cgroup=None, **options):
    """subprocess.run() as the test user. Output is captured, as text unless text=False."""
    options = {"text": True, "timeout": TIMEOUT * 2, "cwd": host.TMP, **options}
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    options.setdefault("stdout", subprocess.PIPE)
    options.setdefault("stderr", subprocess.PIPE)
    result = subprocess.run(as_user(argv, root, cgroup), env=environment(env), **options)
    errors = result.stderr or ""
    errors = errors if isinstance(errors, str) else errors.decode(errors="replace")
    check_sanitizers(errors)
    if check and result.returncode != 0:
        raise AssertionError(f"{argv} exited with {result.returncode}:\n{errors}{result.stdout}")
    return result


def bulkhead(*args, **options):
    """Runs one command of the product to its end."""
    return run([host.BULKHEAD, *args], **options)


class Process:
    """A program in the background, in a cgroup of its own so that nothing outlives close().

    Its stdout and stderr go to files unless Popen options say otherwise. One that a test starts
    is closed with that test; a wider fixture calls close() itself, or uses `with`.
    """

    def __init__(self, argv, env=None, root=False, cgroup=None, scoped=True, **options):
        self.argv = argv
        self.cgroup = cgroup or Cgroup()
        self.files = Path(tempfile.mkdtemp(prefix="output-", dir=host.TMP))
        with open(self.files / "out", "ab") as out, open(self.files / "err", "ab") as err:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, "cwd": host.TMP}
            self.popen = subprocess.Popen(
                as_user(argv, root, self.cgroup), env=environment(env), **{**defaults, **options}
            )
        self.pid = self.popen.pid
        self.final = None
        if scoped and scopes:
            scopes[-1].callback(self.close)

    def read(self, name):
        return self.final[name] if self.final else (self.files / name).read_text(errors="replace")

    def stdout(self):
        return self.read("out")

    def stderr(self):
        return self.read("err")

    def running(self):
        return self.popen.poll() is None

    def wait_until(self, condition, what, timeout=TIMEOUT):
        """Like wait_for(), but fails at once if the program ends first."""
        def check():
            running = self.running()
            value = condition()
            assert value or running, (
                f"exited with {self.popen.returncode} before {what}:\n{self.stderr()}"
            )
            return value

        return wait_for(check, what, timeout)

    def wait_output(self, pattern, timeout=TIMEOUT):
        """Returns the first match of a regular expression in stdout or stderr."""
        return self.wait_until(
            lambda: re.search(pattern, self.stdout() + self.stderr()), repr(pattern), timeout
        )

    def send_signal(self, number):
        if self.running():
            os.kill(self.pid, number)

    def wait(self, timeout=TIMEOUT):
        return self.popen.wait(timeout)

    def stop(self, number=signal.SIGTERM):
        """Signals the program and returns its exit status."""
        self.send_signal(number)
        try:
            return self.wait()
        except subprocess.TimeoutExpired:
            raise AssertionError(f"{self.argv} ignored {signal.Signals(number).name}") from None

    def close(self):
        if self.final:
            return
        try:
            self.stop()
        finally:
            self.cgroup.remove()
            self.popen.wait()
            self.final = {name: self.read(name) for name in ("out", "err")}
            shutil.rmtree(self.files, ignore_errors=True)
            print(f"--- stderr of {Path(self.argv[0]).name}\n{self.stderr()[-SHOWN_BYTES:]}")
        check_sanitizers(self.stderr())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@contextlib.contextmanager
def scope():
    with contextlib.ExitStack() as stack:
        scopes.append(stack)
        try:
            yield
        finally:
            scopes.pop()
