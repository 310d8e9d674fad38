"""The commands that are clients of the daemon, and the command line as a whole."""

import functools
import json
import os
import pty
import re
import shlex
import unicodedata

import pytest
from harness import BULKHEAD, EXAMPLE, FIXTURES, NODE_MODULES, PREFIX, Process
from harness import bulkhead, example_spec, node_server_spec, python_spec, run, wait_for
from harness.host import SOURCE

LONG = bool(os.environ.get("BULKHEAD_TEST_LONG"))


@pytest.fixture(scope="module")
def shared(module_daemon):
    module_daemon.create(id="id-1", name="hello", workspace="acme")
    return module_daemon


def address(daemon):
    return {"BULKHEAD_SOCKET": daemon.socket}


def on_terminal(*args, env):
    """Returns what the command wrote to a terminal."""
    ours, theirs = pty.openpty()
    bulkhead(*args, env={"TERM": "xterm", **env}, stdout=theirs)
    os.close(theirs)
    with os.fdopen(ours, "rb", buffering=0) as terminal:
        return terminal.read(65536).decode()


@functools.cache
def all_commands():
    listed = re.findall(r"^  ([a-z]+(?: [a-z]+)?)  ", bulkhead("--help").stdout, re.MULTILINE)
    assert len(listed) > 30
    return listed


def test_every_command_has_help_with_examples_that_use_its_own_options():
    for command in all_commands():
        page = bulkhead(*command.split(), "--help").stdout
        assert page.startswith(f"Usage: bulkhead {command}")
        options, examples = page.split("Examples:\n")
        assert [line for line in options.splitlines() if len(line) > 80 and line.split()[1:]] == []

        own = re.findall(rf"bulkhead {command}\b(.*)", examples.replace("\\\n", ""))
        assert own, f"{command} has no example"
        for words in map(shlex.split, own):
            flags = words[:words.index("--")] if "--" in words else words
            flags = flags[:flags.index("|")] if "|" in flags else flags
            assert [f for f in flags if f.startswith("--") and f not in options] == [], command


def test_the_manual_page_has_every_command_and_is_valid_roff():
    page = PREFIX / "share/man/man1/bulkhead.1"
    result = run(["groff", "-man", "-ww", "-Tascii", "-P-cbou", "-rLL=200n", page])
    assert result.stderr == ""
    assert [name for name in all_commands() if f"bulkhead {name}" not in result.stdout] == []


def test_the_reference_names_every_command():
    page = (SOURCE / "docs/commands.md").read_text()
    assert [name for name in all_commands() if f"`{name}" not in page] == []


@pytest.mark.parametrize("args, words", [
    (["lgos"], "did you mean 'logs'?"),
    (["list"], "did you mean 'ps'?"),
    (["token", "craete"], "did you mean 'token create'?"),
    (["secret", "list"], "did you mean 'secret ls'?"),
    (["ps", "--jsno"], "did you mean --json?"),
    (["ps", "--workspace"], "--workspace needs a value"),
    (["ps", "extra"], "too many arguments"),
    (["logs"], "logs needs INSTANCE"),
    (["token"], "Usage: bulkhead token COMMAND"),
    (["token", "create"], "needs --workspace"),
    (["secret", "set", "-w", "a", "KEY=value"], "goes on stdin"),
    (["call", "a", "b", "{a: 1}"], "line 1, column"),
    ([], "Usage: bulkhead COMMAND"),
])
def test_wrong_usage_is_status_2_with_a_hint(args, words):
    result = bulkhead(*args, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr


def test_version_and_a_full_disk_on_stdout():
    assert re.fullmatch(r"bulkhead \d+\.\d+\.\d+\n", bulkhead("--version").stdout)
    with open("/dev/full", "w") as full:
        assert bulkhead("--version", stdout=full, check=False).returncode == 1


def test_without_a_daemon(scratch):
    result = bulkhead("ps", env={"BULKHEAD_SOCKET": scratch / "none"}, check=False)
    assert result.returncode == 1
    assert f"no daemon answers at {scratch}/none" in result.stderr


def test_every_listing_is_an_array_in_json(shared):
    for listing in "ps -q,top,tools hello,workspace ls,token ls,secret ls,image ls".split(","):
        assert isinstance(json.loads(shared.cli(*listing.split(), "--json").stdout), list)


def test_tables_are_aligned_by_width_on_screen(shared):
    shared.create(name="日本語 notes", workspace="wide")
    lines = shared.cli("ps").stdout.splitlines()

    def width(text):
        return sum(2 if unicodedata.east_asian_width(c) == "W" else 1 for c in text)

    assert len(lines) >= 3
    assert len({width(line[:re.search("STATE|running", line).start()]) for line in lines}) == 1


def test_colour_only_on_a_terminal_and_never_under_no_color(shared):
    assert "\033[32mrunning" in on_terminal("ps", env=address(shared))
    assert "\033" not in on_terminal("ps", env={**address(shared), "NO_COLOR": "1"})
    assert "\033" not in shared.cli("ps", env={"TERM": "xterm"}).stdout


def test_tools_and_call(shared):
    assert re.search(r"^add +a b +Add two numbers$", shared.cli("tools", "hello").stdout, re.M)
    assert shared.cli("call", "hello", "add", '{"a": 2, "b": 3}').stdout == "5\n"

    big = "é" * 100_000
    result = shared.cli("call", "--json", "id-1", "echo", "-", input=json.dumps({"message": big}))
    assert json.loads(result.stdout)["content"][0]["text"] == big

    refused = shared.cli("call", "hello", "add", check=False)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "two numbers" in refused.stderr
    assert "Unknown tool" in shared.cli("call", "hello", "nothing", check=False).stderr


def test_call_needs_no_listing_before_it_on_a_pinned_instance(shared):
    instance = shared.create(example_spec(tools={"pin": True, "deny": ["echo"]}))
    assert shared.cli("call", instance.id, "add", '{"a": 2, "b": 3}').stdout == "5\n"
    assert "does not allow" in shared.cli("call", instance.id, "echo", check=False).stderr


@pytest.mark.parametrize("mode", ["streamableHttp", "sse"] if LONG else ["sse"])
def test_call_reaches_a_server_that_speaks_http_itself(shared, mode):
    shared.cli("workspace", "set", "http", "--mounts", NODE_MODULES)
    spec = node_server_spec("server-everything", mode, transport="http", port=3001)
    instance = shared.create(spec, workspace="http")
    assert "hi" in shared.cli("call", instance.id, "echo", '{"message": "hi"}').stdout

    slow = ["trigger-long-running-operation", '{"duration": 600}']
    late = shared.cli("call", "--timeout", "2s", instance.id, *slow, check=False)
    assert (late.returncode, "no answer within 2s" in late.stderr) == (1, True)
    instance.delete()


def test_tools_follows_the_pages_of_a_stateless_server(shared):
    spec = python_spec(FIXTURES / "stateless_server.py", transport="http", port=8000)
    instance = shared.create(spec)
    listed = json.loads(shared.cli("tools", "--json", instance.id).stdout)
    assert listed == [{"name": "first"}, {"name": "second"}]
    assert shared.cli("call", instance.id, "second").stdout == "second\n"


def test_a_server_cannot_send_the_command_to_another_instance(shared):
    victim = shared.create(workspace="victim")
    spec = python_spec(FIXTURES / "stateless_server.py", victim.path, transport="http", port=8000)
    assert shared.cli("tools", shared.create(spec).id, check=False).returncode == 1
    assert victim.get()["mcp"]["sessions"] == 0


def test_a_result_cannot_steer_the_terminal_but_reaches_a_pipe_unchanged(shared):
    args = ["call", "hello", "echo", json.dumps({"message": "\033[2Jx\x9b"})]
    assert shared.cli(*args).stdout == "\033[2Jx\x9b\n"
    assert on_terminal(*args, env=address(shared)) == "\\x1b[2Jx\\xc2\\x9b\r\n"


def test_logs_are_harmless_and_can_be_followed(shared):
    script = r"printf 'one\n\033]0;title\007\rtwo\n' >&2; exec $0"
    mounts = [{"source": str(EXAMPLE), "target": "/hello"}]
    shared.cli("workspace", "set", "noisy", "--mounts", EXAMPLE.parent)
    spec = {"type": "command", "command": "sh", "args": ["-c", script, "/hello"], "mounts": mounts}
    shared.create(spec, id="noisy", workspace="noisy")

    follower = Process([BULKHEAD, "logs", "-f", "noisy"], address(shared))
    follower.wait_output("two")
    text = shared.cli("logs", "noisy").stdout
    assert "one\n" in text and not set(text) & set("\033\007\r")
    assert len(shared.cli("logs", "--tail", "1", "noisy").stdout.splitlines()) == 1

    shared.cli("restart", "noisy")
    wait_for(lambda: follower.stdout().count("two") == 2, "the second start's lines")
    shared.cli("rm", "noisy")
    assert follower.wait() == 0


def test_an_instance_is_named_by_id_or_by_a_name_that_is_not_ambiguous(shared):
    shared.create(id="twin-1", name="twin", workspace="one")
    shared.create(id="twin-2", name="twin", workspace="two")
    assert "add --workspace" in shared.cli("rm", "twin", check=False).stderr
    assert json.loads(shared.cli("inspect", "-w", "two", "twin").stdout)["id"] == "twin-2"
    assert "did you mean 'hello'?" in shared.cli("logs", "helo", check=False).stderr

    result = shared.cli("rm", "twin-1", "missing", "twin-2", check=False)
    assert (result.returncode, result.stdout) == (1, "twin-1\ntwin-2\n")
    assert "twin" not in shared.cli("ps").stdout


def test_top_and_inspect_show_use_and_no_values(shared):
    shared.create(example_spec(environment={"KEY": "marker-value"}), id="measured", workspace="top")
    [row] = json.loads(shared.cli("top", "-w", "top", "--json").stdout)
    assert row["usage"]["memory_bytes"] > 0 and 0 <= row["usage"]["cpu_percent"] < 50
    assert re.search(r"running +[\d.]+ +[\d.]+ .iB +512 MiB +\d", shared.cli("top").stdout)

    text = shared.cli("inspect", "measured").stdout
    assert "KEY" in text and "marker-value" not in text


def test_workspace_grants_are_set_one_by_one_and_cleared(shared):
    def grants():
        rows = json.loads(shared.cli("workspace", "ls", "--json").stdout)
        return next((row for row in rows if row["id"] == "a%?b"), None)

    shared.cli("workspace", "set", "a%?b", "--memory", "2g", "--instances", "3",
               "--host-port", "5432,6379", "--host-port", "80")
    shared.cli("workspace", "set", "a%?b", "--egress", "public,db.corp:5432", "--memory", "")
    row = grants()
    assert (row["memory"], row["instances"]) == (None, 3)
    assert (sorted(row["host_ports"]), row["egress"]) == ([80, 5432, 6379], "public,db.corp:5432")

    shared.cli("workspace", "rm", "a%?b")
    assert grants() is None


def test_a_token_is_printed_alone_and_can_be_revoked(shared):
    output = shared.cli("token", "create", "-w", "acme", "--instance", "hello", "--name", "laptop")
    assert re.fullmatch(r"\S+\n", output.stdout)
    api = shared.api.with_token(output.stdout.strip())
    assert api.get("/mcp/id-1/none").status != 401
    assert re.search(r"laptop +acme +call +\d+s +id-1", shared.cli("token", "ls").stdout)

    shared.cli("token", "create", "-w", "other", "--name", "laptop")
    assert shared.cli("token", "revoke", "laptop", check=False).returncode == 1
    shared.cli("token", "revoke", "--workspace", "acme", "laptop")
    assert api.get("/mcp/id-1/none").status == 401
    assert shared.cli("token", "revoke", "-w", "acme", "laptop", check=False).returncode == 1
    shared.cli("token", "revoke", "laptop")


def test_config_in_other_forms(shared):
    text = shared.cli("config", "--vscode", "--sse", "--no-token", "hello").stdout
    assert json.loads(text) == {"servers": {"hello": {
        "type": "sse",
        "url": f"{shared.url}/mcp/id-1/sse",
        "headers": {"Authorization": "Bearer TOKEN"},
    }}}


def test_a_secret_goes_from_stdin_to_the_server(shared):
    shared.cli("secret", "set", "-w", "vault", "KEY", input="two\nlines \r\n")
    shared.create(example_spec(env_vars=["KEY"]), id="keeper", workspace="vault")
    assert shared.cli("exec", "keeper", "printenv", "KEY").stdout == "two\nlines \n"
    assert re.search(r"KEY +vault", shared.cli("secret", "ls").stdout)

    assert shared.cli("secret", "rm", "-w", "vault", "..", check=False).returncode == 1
    shared.cli("secret", "rm", "-w", "vault", "KEY")
    assert shared.cli("secret", "ls", "-w", "vault", "--json").stdout == "[]\n"


def test_a_terminal_gets_a_silent_prompt_and_a_live_top(shared):
    ours, theirs = pty.openpty()
    options = {"stdin": theirs, "stdout": theirs, "start_new_session": True}
    with os.fdopen(ours, "r+b", buffering=0) as terminal:
        argv = [BULKHEAD, "secret", "set", "-w", "tty", "KEY"]
        prompt = Process(argv, address(shared), **options)
        prompt.wait_output("Value: ")
        terminal.write(b"typed\n")
        assert prompt.wait() == 0

        Process([BULKHEAD, "top", "--interval", "100ms"], address(shared), **options)
        os.close(theirs)
        shown = b""
        while shown.count(b"CPU%") < 2:
            shown += terminal.read(65536)
        assert b"typed" not in shown

    shared.create(example_spec(env_vars=["KEY"]), id="prompted", workspace="tty")
    assert shared.cli("exec", "prompted", "printenv", "KEY").stdout == "typed\n"


def test_bash_completes_commands_options_and_names(shared):
    shared.create(name="he$(touch x)", workspace="sly")
    script = f"""
        . {PREFIX}/share/bash-completion/completions/bulkhead
        COMP_WORDS=(bulkhead "$@") COMP_CWORD=$#
        _bulkhead bulkhead "${{@: -1}}"
        echo "${{COMPREPLY[@]}}"
    """

    def complete(*words):
        return run(["bash", "-c", script, "-", *words], env=address(shared)).stdout.split()

    assert complete("wo") == ["workspace"]
    assert complete("token", "") == ["create", "ls", "revoke"]
    assert complete("logs", "--fo") == ["--follow"]
    assert complete("logs", "-f", "he") == ["hello"]
    assert complete("ps", "-w", "ac") == ["acme"]
    assert complete("token", "create", "--role", "") == ["call", "manage"]
    assert complete("exec", "hello", "--", "") == []


def test_zsh_completes():
    script = f"""
        compadd() {{ print -r -- ${{(P)2}} }}
        words=(bulkhead token '') CURRENT=3
        . {PREFIX}/share/zsh/vendor-completions/_bulkhead
    """
    assert run(["zsh", "-fc", script]).stdout == "create ls revoke\n"
