"""Small HTTP and MCP clients. Tests of the protocol itself use the official SDK instead."""

import http.client
import itertools
import json as jsonlib
from dataclasses import dataclass

from .wait import TIMEOUT


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        return self.body.decode(errors="replace")

    @property
    def json(self):
        return jsonlib.loads(self.body)

    def messages(self):
        """The JSON messages of the body, whether it is one document or an event stream."""
        if not self.headers.get("Content-Type", "").startswith("text/event-stream"):
            return [self.json]
        lines = (line[5:].strip() for line in self.body.split(b"\n") if line.startswith(b"data:"))
        return [jsonlib.loads(line) for line in lines if line]


class Api:
    """Requests to one port with one token, each on a new connection."""

    def __init__(self, port, token=None, address="127.0.0.1"):
        self.address = address
        self.port = port
        self.token = token

    def with_token(self, token):
        return Api(self.port, token, self.address)

    def open(self, method, path, json=None, body=None, headers=None, timeout=TIMEOUT):
        """Sends a request and returns the unread http.client response, for streams.

        A header whose value is None is left out.
        """
        sent = {"Connection": "close"}
        if self.token:
            sent["Authorization"] = f"Bearer {self.token}"
        if json is not None:
            body = jsonlib.dumps(json).encode()
        if body is not None:
            sent["Content-Type"] = "application/json"
        sent = {k: v for k, v in {**sent, **(headers or {})}.items() if v is not None}
        connection = http.client.HTTPConnection(self.address, self.port, timeout=timeout)
        connection.request(method, path, body, sent)
        response = connection.getresponse()
        if connection.sock:
            connection.sock.close()  # the response holds the socket open until it is closed too
        return response

    def request(self, method, path, json=None, expect=None, **options):
        with self.open(method, path, json, **options) as raw:
            response = Response(raw.status, raw.headers, raw.read())
        assert expect in (None, response.status), (
            f"{method} {path}: {response.status}, not {expect}: {response.text[:2000]}"
        )
        return response

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, json=None, **options):
        return self.request("POST", path, json, **options)

    def put(self, path, json=None, **options):
        return self.request("PUT", path, json, **options)

    def delete(self, path, **options):
        return self.request("DELETE", path, **options)


class McpError(Exception):
    """A JSON-RPC error, or an HTTP status that is not 200."""

    def __init__(self, message, status=200, code=None):
        super().__init__(message)
        self.status = status
        self.code = code


class McpClient:
    """One Streamable HTTP session. It shakes hands when it is made, unless initialize=False."""

    def __init__(self, api, path, version="2025-11-25", initialize=True):
        self.api = api
        self.path = path
        self.version = version
        self.session_id = None
        self.ids = itertools.count(1)
        self.server = self.initialize() if initialize else None

    def headers(self):
        return {
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": self.version,
            "Mcp-Session-Id": self.session_id,
        }

    def post(self, message, **options):
        """Sends one message, and returns the HTTP response whatever it is."""
        response = self.api.post(self.path, message, headers=self.headers(), **options)
        self.session_id = response.headers.get("Mcp-Session-Id", self.session_id)
        return response

    def request(self, method, params=None, **options):
        message = {"jsonrpc": "2.0", "id": next(self.ids), "method": method, "params": params or {}}
        response = self.post(message, **options)
        if response.status != 200:
            raise McpError(f"HTTP {response.status}: {response.text}", response.status)
        for reply in response.messages():
            if reply.get("id") != message["id"] or "method" in reply:
                continue
            if "error" in reply:
                raise McpError(reply["error"]["message"], code=reply["error"]["code"])
            return reply["result"]
        raise AssertionError(f"no answer to {method}: {response.text}")

    def initialize(self, **options):
        result = self.request("initialize", {
            "protocolVersion": self.version,
            "capabilities": {},
            "clientInfo": {"name": "bulkhead-tests", "version": "1"},
        }, **options)
        self.version = result["protocolVersion"]
        response = self.post({"jsonrpc": "2.0", "method": "notifications/initialized"}, **options)
        if response.status != 202:
            raise McpError(f"HTTP {response.status}: {response.text}", response.status)
        return result

    def tools(self):
        return [tool["name"] for tool in self.request("tools/list")["tools"]]

    def call(self, tool, arguments=None, **options):
        """Returns the whole result of a tool call."""
        return self.request("tools/call", {"name": tool, "arguments": arguments or {}}, **options)

    def text(self, tool, arguments=None, **options):
        """Returns the text of a tool call that must succeed."""
        result = self.call(tool, arguments, **options)
        assert not result.get("isError"), result
        return "".join(part.get("text", "") for part in result["content"])

    def close(self):
        return self.api.delete(self.path, headers=self.headers())
