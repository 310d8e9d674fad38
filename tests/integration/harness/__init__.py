"""What the tests need to run the installed product as an ordinary user."""

from .client import Api, McpClient, McpError, Response
from .daemon import Daemon, Instance, example_spec, node_server_spec, python_spec, shell_spec
from .host import BUILD, BULKHEAD, EXAMPLE, FIXTURES, NODE_MODULES, PREFIX, TESTS, TMP, TOOLS
from .host import free_port, give, require_tool, user
from .process import Process, bulkhead, run
from .wait import TIMEOUT, wait_for

__all__ = [
    "Api", "BUILD", "BULKHEAD", "Daemon", "EXAMPLE", "FIXTURES", "Instance", "McpClient",
    "McpError", "NODE_MODULES", "PREFIX", "Process", "Response", "TESTS", "TIMEOUT", "TMP",
    "TOOLS", "bulkhead", "example_spec", "free_port", "give", "node_server_spec", "python_spec",
    "require_tool", "run", "shell_spec", "user", "wait_for",
]
