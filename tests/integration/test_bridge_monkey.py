"""Clients of every kind do seeded random things while processes die, under the sanitizers.

Whatever happens to a request, it ends, and an answer is its own.
"""

import http.client
import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import McpError
from harness.bridge import Modern, Session, puppet_spec, retry, rpc, tool_call, value

SECONDS = 60 if os.environ.get("BULKHEAD_TEST_LONG") else 2
CLIENTS = 6


class Monkey:
    def __init__(self, instance, seed, crashes):
        self.instance = instance
        self.crashes = crashes
        self.chance = random.Random(seed)
        self.client = None
        self.responses = []
        self.echoes = 0

    def open(self, message):
        """Sends a request, and leaves its response unread."""
        body, headers = (
            self.client.dress(message, None) if self.modern else (message, self.client.headers())
        )
        connection = http.client.HTTPConnection("127.0.0.1", self.client.api.port)
        self.responses.append(connection)
        headers = {name: text for name, text in headers.items() if text}
        headers["Authorization"] = f"Bearer {self.client.api.token}"
        connection.request("POST", self.client.path, json.dumps(body), headers)

    def reconnect(self):
        self.modern = self.chance.random() < 0.3
        capabilities = self.chance.choice([{}, {"elicitation": {}}])
        self.client = (Modern if self.modern else Session)(self.instance, capabilities)

    def echo(self):
        tag = self.chance.random()
        call = tool_call("shuffle", 1, token=1, tag=tag)
        answer = self.client.answer(call)
        assert answer["id"] == 1
        # All clients have one token, so a question that an abandoned call asks late can come here.
        while "requestState" in answer.get("result", {}):
            answer = self.client.answer({**retry(call, answer["result"], {}), "id": 1})
        if "result" in answer:
            assert value(answer) == tag
            self.echoes += 1

    def leave_a_call(self):
        ask = ("ask", {"method": self.chance.choice(["roots/list", "elicitation/create"])})
        calls = [("hold", {"tag": 0}), ask, ("sleep", {"seconds": 0.05})]
        name, arguments = self.chance.choice(calls)
        self.open(tool_call(name, 2, token=2, **arguments))

    def hang_up(self):
        while self.responses:
            self.responses.pop().close()
        self.client.post(rpc("notifications/cancelled", {"requestId": 2}))

    def follow(self):
        uri = f"x://{self.chance.randrange(3)}"
        if self.modern:
            wanted = {"toolsListChanged": True, "resourceSubscriptions": [uri]}
            self.open(rpc("subscriptions/listen", {"notifications": wanted}, 3))
            return
        method = self.chance.choice(["resources/subscribe", "resources/unsubscribe"])
        self.client.post(rpc(method, {"uri": uri}, 3))
        self.responses.append(self.client.get())

    def notify(self):
        method, params = self.chance.choice(
            [("tools/list_changed", {}), ("resources/updated", {"uri": "x://1"})]
        )
        self.client.post(tool_call("notify", 4, method="notifications/" + method, params=params))

    def other(self):
        self.client.post(
            self.chance.choice(
                [rpc("tools/list", id=5), tool_call("release", 5), tool_call("end_listens", 5)]
            )
        )

    def leave(self):
        if not self.modern:
            self.client.close()
        self.reconnect()

    def crash(self):
        if self.crashes > 0:
            self.crashes -= 1
            self.client.post(tool_call("exit", 6))

    def run(self):
        actions = [self.echo] * 40 + [self.leave_a_call, self.hang_up, self.follow] * 10
        actions += [self.notify, self.other] * 10 + [self.leave] * 4 + [self.crash]
        deadline = time.monotonic() + SECONDS
        while time.monotonic() < deadline or not self.echoes:
            try:
                (self.chance.choice(actions) if self.client else self.reconnect)()
            except McpError:
                self.client = None
        if self.client:
            self.hang_up()
        return self.echoes


@pytest.mark.parametrize(
    "era, mode",
    [("legacy", "shared"), ("legacy", "isolated"), ("modern", "auto"), ("dual", "auto")],
)
def test_monkeys(make_daemon, era, mode):
    daemon = make_daemon(BULKHEAD_MAX_SESSION_PROCESSES=CLIENTS + 2, BULKHEAD_CALL_TIMEOUT="5s")
    instance = daemon.create(puppet_spec(era, sessions=mode))
    # Where all share one process, each crash restarts the sandbox, after a longer pause each time.
    apart = mode != "shared" and era != "modern"
    crashes = [1000] * CLIENTS if apart else [1, 1] + [0] * (CLIENTS - 2)
    monkeys = [Monkey(instance, f"{era}{n}", count) for n, count in enumerate(crashes)]
    with ThreadPoolExecutor(CLIENTS) as pool:
        print(list(pool.map(Monkey.run, monkeys)))

    daemon.cli("restart", instance.id)
    assert Session(instance).use("echo", still="there") == {"still": "there"}
    monkeys[0].reconnect()
    monkeys[0].leave_a_call()
    monkeys[0].follow()
    instance.delete()
