"""Spans reach a collector, join the caller's trace, and name themselves to the server."""

import base64
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from harness import FIXTURES, example_spec, require_tool, run, wait_for
from harness.agentarea import metric
from harness.bridge import Session, puppet_spec, tool_call, value
from harness.wire import http_spec, message

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
SAMPLED, UNSAMPLED = (f"00-{TRACE}-{PARENT}-0{flag}" for flag in (1, 0))


def node(*arguments, **options):
    return json.loads(run([require_tool("node"), FIXTURES / "traces.mjs", *arguments],
                          **options).stdout)


def attributes(holder):
    return {pair["key"]: pair["value"]["stringValue"] for pair in holder.get("attributes", [])}


class Collector(ThreadingHTTPServer):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.server.requests.append((self.path, self.headers, body))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.url, self.requests = f"http://127.0.0.1:{self.server_port}", []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def spans(self, awaited):
        """All so far, once one has that text in its name. Protobuf messages can be joined."""
        def received():
            return b"".join(body for _, _, body in self.requests)

        wait_for(lambda: awaited.encode() in received(), "the span")
        self.batches = node("decode", input=received().hex())["resourceSpans"]
        found = [span for batch in self.batches for span in batch["scopeSpans"][0]["spans"]]
        for span in found:
            for key in ("traceId", "spanId", "parentSpanId"):
                span[key] = base64.b64decode(span.get(key, "")).hex()
        return found


@pytest.fixture
def collector():
    with Collector() as server:
        yield server
        server.shutdown()


def test_a_span_joins_the_sdks_trace_and_shows_its_wait(make_daemon, collector):
    daemon = make_daemon(OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, OTEL_SERVICE_NAME="mcp",
                         OTEL_EXPORTER_OTLP_HEADERS="Authorization=Basic%20a2V5",
                         OTEL_RESOURCE_ATTRIBUTES="site=north, rack=4")
    instance = daemon.create(example_spec(idle_timeout="100ms"), workspace="acme")
    wait_for(lambda: instance.get()["state"] == "sleeping", "the sleep")
    turn = node("call", instance.url, env={"TOKEN": daemon.token})

    spans = collector.spans("tools/call echo")
    [call] = [span for span in spans if span["name"] == "tools/call echo"]
    [wait] = [span for span in spans if span["parentSpanId"] == call["spanId"]]
    assert (call["traceId"], call["parentSpanId"]) == (turn["traceId"], turn["spanId"])
    assert (wait["name"], wait["traceId"]) == ("wait for the server", turn["traceId"])
    assert call["startTimeUnixNano"] == wait["startTimeUnixNano"] < wait["endTimeUnixNano"]
    assert wait["endTimeUnixNano"] <= call["endTimeUnixNano"] and "status" not in call
    assert attributes(call) == {
        "mcp.method.name": "tools/call", "gen_ai.tool.name": "echo", "bulkhead.outcome": "ok",
        "bulkhead.workspace": "acme", "bulkhead.instance": instance.id}
    assert attributes(collector.batches[0]["resource"]) == {
        "service.name": "mcp", "site": "north", "rack": "4"}
    for path, headers, body in collector.requests:
        assert (path, headers["Authorization"]) == ("/v1/traces", "Basic a2V5")
        assert b"private-marker" not in body


def test_the_server_is_told_of_our_span_and_the_caller_decides_what_is_sampled(make_daemon,
                                                                               collector):
    daemon = make_daemon(OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=f"{collector.url}/own")
    session, web = Session(daemon.create(puppet_spec())), daemon.create(http_spec())

    def told_on_stdin(meta):
        call = tool_call("whoami")
        call["params"]["_meta"] = meta
        return value(session.answer(call))["seen"][-1]["params"]["_meta"]

    def told_in_a_header(method, parent):
        reply = daemon.api.post(web.path, message(method),
                                headers={"X-Echo": "1", "Traceparent": parent})
        [told] = [text for name, text in reply.json["headers"] if name.lower() == "traceparent"]
        return told

    meta = told_on_stdin({"traceparent": SAMPLED, "kept": 1})
    quiet = told_in_a_header("unsampled", UNSAMPLED)
    fresh = told_in_a_header("malformed", SAMPLED.upper())
    header = told_in_a_header("sampled", SAMPLED)
    daemon.api.post(web.path, message("no/such \x1b last"))

    spans = {span["spanId"]: span for span in collector.spans("last")}
    assert meta["kept"] == 1 and quiet.startswith(f"00-{TRACE}-") and quiet.endswith("-00")
    for told in (meta["traceparent"], header):
        span = spans[told.split("-")[2]]
        assert (span["traceId"], span["parentSpanId"]) == (told.split("-")[1], PARENT)
    assert quiet.split("-")[2] not in spans and TRACE not in fresh
    assert spans[fresh.split("-")[2]]["parentSpanId"] == ""
    assert [s["status"]["code"] for s in spans.values() if s["name"].endswith("last")] == [2]


def test_a_call_through_the_one_url_is_a_child_of_the_callers_span(make_daemon, collector):
    daemon = make_daemon(OTEL_EXPORTER_OTLP_ENDPOINT=collector.url)
    daemon.create(puppet_spec(), id="member")
    client = Session(SimpleNamespace(daemon=daemon, path="/mcp"))

    in_meta = tool_call("member__echo")
    in_meta["params"]["_meta"] = {"traceparent": SAMPLED}
    client.answer(in_meta)
    daemon.api.post("/mcp", tool_call("member__meta"),
                    headers={**client.headers(), "Traceparent": SAMPLED})
    client.use("member__whoami")

    parents = {span["name"]: span["parentSpanId"] for span in collector.spans("whoami")}
    assert [parents[f"tools/call {tool}"] for tool in ("echo", "meta", "whoami")] == [
        PARENT, PARENT, ""]


def test_without_a_collector_the_callers_traceparent_passes_as_it_is(module_daemon):
    web = module_daemon.create(http_spec())
    reply = module_daemon.api.post(web.path, message("ping"),
                                   headers={"X-Echo": "1", "Traceparent": SAMPLED})
    assert ["Traceparent", SAMPLED] in reply.json["headers"]


def test_a_collector_that_hangs_or_is_gone_holds_up_nothing(make_daemon):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        daemon = make_daemon(
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{silent.getsockname()[1]}")
        client = daemon.create().mcp
        with silent.accept()[0]:
            assert client.text("echo", {"message": "hi"}) == "hi"
            daemon.reload()
    assert client.text("echo", {"message": "hi"}) == "hi"
    wait_for(lambda: metric(daemon, "traced_calls_dropped_total"), "the count")
    assert "spans are being dropped" in daemon.log()


def test_a_ratio_and_a_protocol_that_is_not_spoken(make_daemon, collector):
    daemon = make_daemon(OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, OTEL_TRACES_SAMPLER_ARG=0.25,
                         OTEL_TRACES_SAMPLER="parentbased_traceidratio")
    web = daemon.create(http_spec())
    daemon.api.post(web.path, [message("ping", id=n) for n in range(400)], expect=200)
    daemon.api.post(web.path, message("last"), headers={"Traceparent": SAMPLED})
    assert 50 < sum(span["name"] == "ping" for span in collector.spans("last")) < 160

    other = make_daemon(OTEL_EXPORTER_OTLP_ENDPOINT=collector.url,
                        OTEL_EXPORTER_OTLP_PROTOCOL="grpc")
    assert "must be http/protobuf" in other.log()
