"""What the console's cookie is good for, and from where. tests/browser has its pages."""

import json
import re
import socket
import struct
from http.cookies import SimpleCookie
from urllib.parse import parse_qs, urlsplit

import pytest

from harness import Api, peers, wait_for
from harness.host import SOURCE
from harness.provider import Provider
from harness.wire import Wire, http_spec

FRIEND = "https://friend.example"
PROOF = {"X-Bulkhead-Console": "1"}


@pytest.fixture(scope="module")
def site(make_module_daemon):
    daemon = make_module_daemon(BULKHEAD_ALLOWED_ORIGINS=FRIEND,
                                BULKHEAD_ADMIN_TOKEN="an admin's; token=with%signs" + "0" * 16)
    daemon.create(http_spec(), id="web")
    daemon.stranger = Api(daemon.port)
    daemon.page = {**PROOF, "Origin": daemon.url}
    daemon.cookie = sign_in(daemon, daemon.page).headers["Set-Cookie"]
    daemon.browser = {**daemon.page, "Cookie": f"other=1; {daemon.cookie.split(';')[0]}; last=2"}
    return daemon


def sign_in(daemon, headers, expect=200):
    return daemon.api.post("/console/session", {"token": daemon.token}, headers=headers,
                           expect=expect)


def test_every_file_is_served_under_a_policy_that_allows_nothing_inline(site):
    files = [p for p in (SOURCE / "console").iterdir() if p.suffix in (".js", ".css", ".svg")]
    for name, path in {"": SOURCE / "console/index.html", **{p.name: p for p in files}}.items():
        reply = site.stranger.get(f"/console/{name}", expect=200)
        policy = reply.headers["Content-Security-Policy"]
        assert reply.text == path.read_text()
        assert "script-src 'self';" in policy and "frame-ancestors 'none'" in policy
        assert set(re.findall(r"'.*?'", policy)) == {"'none'", "'self'", "'script'"}
    assert site.stranger.get("/console", expect=308).headers["Location"] == "console/"
    site.stranger.get("/console/meson.build", expect=404)


def test_the_cookie_counts_only_beside_the_header_that_needs_a_script(site):
    assert {"HttpOnly", "SameSite=Strict"} <= set(site.cookie.split("; "))
    assert site.stranger.get("/me", headers=site.browser, expect=200).json["admin"]
    site.stranger.get("/me", headers={**site.browser, "X-Bulkhead-Console": None}, expect=401)
    for cookie in ("bulkhead=", "bulkhead=%", "bulkhead=" + "a" * 5000, "bulkhead", ";; ;"):
        site.stranger.get("/me", headers={**site.browser, "Cookie": cookie}, expect=401)


@pytest.mark.parametrize("origin", [None, "null", FRIEND, "http://127.0.0.1:1"])
def test_a_change_needs_our_own_origin(site, origin):
    site.stranger.put("/workspaces/acme", {}, headers=site.browser, expect=200)
    elsewhere = {**site.browser, "Origin": origin}
    site.stranger.put("/workspaces/acme", {}, headers=elsewhere, expect=403)
    site.stranger.delete("/console/session", headers=elsewhere, expect=403)
    sign_in(site, elsewhere, expect=403)


def test_only_the_page_signs_in_or_out(site):
    sign_in(site, {}, expect=403)
    site.stranger.post("/console/session", {"token": "x"}, headers=site.page, expect=401)
    site.stranger.delete("/console/session", expect=403)
    reply = site.stranger.delete("/console/session", headers=site.page, expect=200)
    assert "Max-Age=0" in reply.headers["Set-Cookie"]


def test_the_cookie_opens_no_server_and_reaches_none(site):
    for path in ("/mcp/web/echo", "/mcp", "/dataplane/v1/instances/web/proxy/echo"):
        site.stranger.get(path, headers=site.browser, expect=401)
    seen = site.api.get("/mcp/web/echo", headers=site.browser, expect=200).json
    assert "Host" in dict(seen["headers"]) and "bulkhead=" not in json.dumps(seen)


def test_under_https_the_cookies_are_this_hosts_alone(make_daemon):
    public = "https://mcp.example.com"
    with Provider() as provider:
        daemon = make_daemon(BULKHEAD_PUBLIC_URL=public + "/team", **provider.settings,
                             BULKHEAD_OIDC_CLIENT_ID="console")
        stranger, page = Api(daemon.port), {**PROOF, "Origin": public}
        cookie = SimpleCookie(sign_in(daemon, page).headers["Set-Cookie"])["__Host-bulkhead"]
        assert cookie["secure"] and cookie["path"] == "/"
        for name, status in ("__Host-bulkhead", 200), ("bulkhead", 401):
            stranger.get("/me", headers={**page, "Cookie": f"{name}={cookie.value}"}, expect=status)

        def begin():
            return stranger.post("/console/session/begin", headers=page)

        wait_for(lambda: begin().status == 200, "the provider's configuration")
        reply = begin()
        query = {k: v for k, (v,) in parse_qs(urlsplit(reply.json["url"]).query).items()}
        assert query["redirect_uri"] == public + "/team/console/" and "resource" not in query
        begun = {**page, "Cookie": reply.headers["Set-Cookie"].split(";")[0]}

    # The provider is down by now.
    finish = "/console/session/code?code=c&state="
    assert "not begun" in stranger.post(finish + "other", headers=begun, expect=403).text
    reply = stranger.post(finish + query["state"], headers=begun, expect=503)
    assert "ask the provider" in reply.text


class Browser:
    """Goes through a sign-in's steps. ask() returns the connection on which the answer comes."""

    def __init__(self, daemon):
        self.daemon, self.cookies = daemon, SimpleCookie()
        wait_for(lambda: self.ask("begin").response().status == 200, "the provider's answer")
        self.state = parse_qs(urlsplit(self.take(self.ask("begin")).json["url"]).query)["state"][0]

    def ask(self, step):
        cookies = "; ".join(f"{name}={cookie.value}" for name, cookie in self.cookies.items())
        wire = Wire(self.daemon)
        self.daemon.wires.append(wire)
        return wire.send(wire.head("POST", f"/console/session/{step}", f"Cookie: {cookies}",
                                   f"Origin: {self.daemon.url}", "X-Bulkhead-Console: 1",
                                   token="none"))

    def show(self, code):
        return self.ask(f"code?code={code}&state={self.state}")

    def take(self, wire, expect=200):
        reply = wire.response()
        assert reply.status == expect, reply.text
        for line in reply.headers.get_all("Set-Cookie", []):
            self.cookies.load(line)
        return reply


@pytest.fixture
def office(make_daemon):
    with Provider() as provider:
        daemon = make_daemon(**provider.settings, BULKHEAD_OIDC_CLIENT_ID="console")
        daemon.provider, daemon.wires = provider, []
        yield daemon
        for wire in daemon.wires:
            wire.close()


def test_made_up_codes_keep_nobody_out(office):
    stranger, regular, newcomer = Browser(office), Browser(office), Browser(office)
    provider = office.provider
    regular.take(regular.show("regular@example.com"))

    provider.answering.clear()
    staying, leaving = ([stranger.show(code) for _ in range(100)] for code in ("stays", "leaves"))
    sign_in, renewal = newcomer.show("newcomer@example.com"), regular.ask("refresh")
    for wire in leaving:
        wire.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        wire.close()
    for front in peers.fronts(office):  # by its answer through each, the manager has had the others
        peers.wire_to(office, front).close()
    provider.answering.set()

    newcomer.take(sign_in)
    regular.take(renewal)
    assert "invalid_grant" in stranger.take(staying[-1], expect=403).text
    assert provider.grants.index("regular@example.com", 1) < 50, "a renewal waits for no code"
    assert provider.grants.count("leaves") < 50


def test_only_a_refresh_token_that_came_from_the_provider_goes_back_to_it(office):
    browser = Browser(office)
    browser.take(browser.show("dev@example.com"))
    office.restart()
    Browser(office)  # which waits until the provider is known
    browser.take(browser.ask("refresh"))

    genuine = browser.cookies["bulkhead-refresh"].value
    for forged in ("x", genuine.replace("dev", "ops"), genuine[1:]):
        browser.cookies["bulkhead-refresh"] = forged
        assert "no sign-in to renew" in browser.take(browser.ask("refresh"), expect=403).text
    assert office.provider.grants == ["dev@example.com"] * 2


def test_a_client_needs_a_provider(make_daemon):
    refusal = make_daemon(BULKHEAD_OIDC_CLIENT_ID="console", start=False).refusal()
    assert "BULKHEAD_OIDC_CLIENT_ID needs BULKHEAD_OIDC_ISSUER" in refusal
