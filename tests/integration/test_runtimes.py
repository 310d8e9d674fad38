"""Programs in Go, Node, Python and Java use threads and TLS under the sandbox's filter."""

import pytest

from harness import FIXTURES, python_spec, require_tool

PORT = 5443
URL = f"https://localhost:{PORT}/v2/"

# The registry is a Go program. It serves the others, on the sandbox's own loopback.
SERVE = f"""
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem \
    -out cert.pem -subj /CN=localhost -addext subjectAltName=DNS:localhost
cat >registry.yml <<END
version: 0.1
storage: {{inmemory: {{}}}}
http: {{addr: "127.0.0.1:{PORT}", tls: {{certificate: cert.pem, key: key.pem}}}}
END
docker-registry serve registry.yml >registry.log 2>&1 &
until grep -q 'listening on' registry.log; do kill -0 $! || exit 1; sleep 0.05; done
"""

PYTHON = f"""
import concurrent.futures as futures, ssl, urllib.request
def get(_):
    context = ssl.create_default_context(cafile="cert.pem")
    return urllib.request.urlopen("{URL}", context=context).status
print(*futures.ThreadPoolExecutor().map(get, [1]), *futures.ProcessPoolExecutor(1).map(get, [1]))
"""

NODE = f"""
const {{ Worker }} = require("worker_threads");
require("os").networkInterfaces();
require("child_process").execSync("true");
new Worker(`fetch("{URL}").then((reply) => console.log(reply.status))`, {{ eval: true }});
"""

RELAY = """
require("child_process").spawn(process.argv[1], process.argv.slice(2), { stdio: "inherit" });
"""


@pytest.fixture(scope="module")
def shell(make_module_daemon):
    require_tool("node")
    server = python_spec(FIXTURES / "shell_server.py")
    # Started through node, so that the sandbox has node's toolchain wherever that is installed.
    args = ["-e", RELAY, "--", server["command"], *server["args"]]
    instance = make_module_daemon().create({"type": "command", "command": "node", "args": args})
    instance.sh(SERVE)
    return instance


def test_python(shell):
    assert shell.sh(f"python3 -c '{PYTHON}'").stdout == "200 200\n"


def test_node(shell):
    assert shell.sh(f"NODE_EXTRA_CA_CERTS=cert.pem node -e '{NODE}'").stdout == "200\n"


def test_java(shell):
    assert "CN=localhost" in shell.sh(f"keytool -printcert -sslserver localhost:{PORT}").stdout
