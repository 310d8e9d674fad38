"""People's accounts at remote servers, with oidc-provider as the authorization server."""

import contextlib
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from harness import Api, McpClient, McpError, Process, free_port, wait_for
from harness.hosted import Hosted
from harness.outside import PRIVATE, PUBLIC, greet
from harness.people import Person
from harness.wire import message
from test_personal import homes, query

SECRET = "OAUTH_ACCOUNT"
CLIENT_SECRET = "a secret: with+signs"
numbers = itertools.count(1)


@pytest.fixture(scope="module")
def daemon(outside, authority, make_module_daemon):
    return make_module_daemon(SSL_CERT_FILE=authority.path, SERVER_PORT=free_port())


@pytest.fixture(scope="module")
def hosted(outside, authority, daemon):
    client = {"client_id": "by-hand", "client_secret": CLIENT_SECRET,
              "redirect_uris": [f"{daemon.url}/console/callback/registered"],
              "grant_types": ["authorization_code", "refresh_token"]}
    with Hosted(outside, authority, [client]) as hosted:
        yield hosted


class Team:
    """A workspace with two members, and a hosted server of the same name."""

    def __init__(self, daemon, hosted):
        self.daemon, self.hosted, self.id = daemon, hosted, f"team{next(numbers)}"
        self.first, self.second = (Person(daemon, f"{n}@{self.id}") for n in ("first", "second"))
        self.grant(members=[f"user:{person.name}" for person in (self.first, self.second)])

    def grant(self, **grants):
        self.daemon.api.put(f"/workspaces/{self.id}", grants, expect=200)

    def create(self, id=None, **fields):
        self.instance = self.daemon.create(self.hosted.spec(self.id, **fields), id, self.id)
        self.route = f"/me/accounts/{self.instance.id}"

    def control(self, **changes):
        return self.hosted.control(self.id, **changes)

    def grants(self):
        return [issued["grant"] for issued in self.control()["issued"]]

    def consent(self, person, account):
        """Returns the body that finishes the connection."""
        begun = person.api.post(self.route, expect=200).json
        self.back = urlsplit(self.hosted.consent(begun["url"], account))
        return {**dict(parse_qsl(self.back.query)), "voucher": begun["voucher"]}

    def connect(self, person, account="one"):
        return person.api.put(self.route, self.consent(person, account), expect=200).json

    def refusal(self, status=502):
        return self.first.api.post(self.route, expect=status).json["message"]

    def ask(self, person):
        """The reply to one call, of which no status may look like a verdict on their token."""
        reply = person.api.post(self.instance.path, message("tools/call", name="whoami"))
        assert reply.status not in (401, 403) and "WWW-Authenticate" not in reply.headers
        return reply.text

    def whoami(self, person):
        reply = json.loads(self.ask(person))
        assert "result" in reply, reply
        return reply["result"]["content"][0]["text"].split()[0]

    def state(self, person):
        [secret] = person.sees(self.instance)["secrets"]
        return secret["state"]


@pytest.fixture
def team(daemon, hosted):
    team = Team(daemon, hosted)
    yield team
    daemon.api.delete(f"/workspaces/{team.id}", expect=200)
    wait_for(lambda: not homes(daemon), "the people's uids to be free")


def test_each_person_calls_as_their_own_account_and_no_token_is_shown(daemon, team):
    team.create()
    assert "connect it at" in team.ask(team.first) and team.control()["asked"] == 0
    replies = [team.connect(team.first, "one"), team.connect(team.second, "two")]
    assert replies[0]["lacks"] == [] and replies[0]["secrets"][0]["oauth"]
    assert (team.whoami(team.first), team.whoami(team.second)) == ("one", "two")

    shown = [json.dumps(replies), team.ask(team.first), team.ask(team.second), daemon.log(),
             daemon.api.get("/audit").text, json.dumps(team.instance.get())]
    files = Path(daemon.env["BULKHEAD_STATE_DIR"]).glob("state.db*")
    everything = "".join(shown).encode() + b"".join(path.read_bytes() for path in files)
    tokens = [issued[kind] for issued in team.control()["issued"]
              for kind in ("access_token", "refresh_token")]
    assert len(tokens) == 4 and not [token for token in tokens if token.encode() in everything]

    team.connect(team.first, "three")
    assert team.whoami(team.first) == "three"
    team.first.take_back(team.instance, SECRET)
    assert "connect it at" in team.ask(team.first) and team.whoami(team.second) == "two"
    daemon.cli("user", "rm", team.second.name)
    assert query(daemon, "SELECT user FROM copies") == []


def test_an_answer_counts_only_for_the_person_and_the_server_that_asked(daemon, team):
    team.create()
    other = team.route
    team.create()
    body = team.consent(team.first, "one")

    link = Api(daemon.port, None).get(f"{team.back.path}?{team.back.query}", expect=303)
    assert unquote(link.headers["Location"]) == (
        f"{daemon.url}/console/#/connect/{team.instance.id}/{team.back.query}")
    assert "Set-Cookie" not in link.headers

    team.second.api.put(team.route, body, expect=403)
    team.first.api.put(other, body, expect=403)
    for change, status in (({"state": "0" * 32}, 403), ({"voucher": "x"}, 403), ({"code": 7}, 400),
                           ({"iss": team.hosted.origin}, 502), ({"iss": None}, 502),
                           ({"code": "wrong"}, 502)):
        team.first.api.put(team.route, {**body, **change}, expect=status)
    team.first.give(team.instance, "a-typed-token", SECRET, expect=400)
    assert team.grants() == [] and team.state(team.first) == "missing"

    daemon.reload()
    team.first.api.put(team.route, body, expect=200)
    assert team.whoami(team.first) == "one"


def test_a_token_is_renewed_ahead_of_time_and_before_a_wake(daemon, team):
    team.create()
    team.control(seconds=13)
    team.connect(team.second, "two")
    daemon.cli("stop", team.instance.id)
    daemon.cli("start", team.instance.id)
    team.connect(team.first, "one")
    team.control(seconds=3600)
    assert team.whoami(team.first) == "one"
    daemon.reload()

    wait_for(lambda: "refresh_token" in team.grants(), "the renewal")
    # By now the remote has also closed the idle connection, which must not cost the call.
    assert team.whoami(team.first) == "one" and team.grants().count("refresh_token") == 1
    assert team.second.sees(team.instance)["own_state"] == "sleeping"
    with Process(["strace", "-fy", "-p", *daemon.pids("manager"), "-e", "trace=fsync,fdatasync"],
                 root=True) as tracer:
        tracer.wait_output("attached")
        assert team.whoami(team.second) == "two" and team.grants().count("refresh_token") == 2
        tracer.wait_output("state.db-wal")  # the old refresh token is spent


def test_a_refused_token_is_renewed_and_an_ended_grant_asks_for_the_person(daemon, team):
    team.create()
    team.connect(team.first)
    for renewals in 1, 2:  # the second needs the rotated refresh token, from the database
        assert team.whoami(team.first) == "one"
        team.control(revoke="token")
        wait_for(lambda: '"one ' in team.ask(team.first), "a call with a new token")
        assert team.grants().count("refresh_token") == renewals
        daemon.restart()

    team.control(revoke="grant")
    wait_for(lambda: "connect it again" in team.ask(team.first), "the link to the console")
    assert team.state(team.first) == "suspended"
    team.connect(team.first, "two")
    assert team.whoami(team.first) == "two"


def test_the_one_url_follows_an_account_from_connecting_to_its_end(team):
    def ask():
        with contextlib.suppress(McpError):
            return json.dumps(client.call(name, {}))
        return ""

    team.create()
    client, name = McpClient(team.first.api, "/mcp"), f"{team.instance.id}__whoami"
    assert client.tools() == []
    team.connect(team.first, "one")
    team.connect(team.second, "two")
    wait_for(lambda: client.tools() == [name], "the remote's tools")
    assert McpClient(team.second.api, "/mcp").text(name, {}).startswith("two ")
    assert '"one ' in ask()

    team.connect(team.first, "three")
    team.control(revoke="token")
    wait_for(lambda: '"three ' in ask(), "a call with a new token")
    team.control(revoke="grant")
    wait_for(lambda: "connect it again at" in ask(), "the link to the console")


def test_a_token_does_not_follow_the_url_elsewhere(daemon, team):
    team.create()
    team.connect(team.first)
    begun = team.consent(team.second, "two")
    spec = team.hosted.spec("elsewhere")
    daemon.api.put(f"/instances/{team.instance.id}", {"json_spec": spec}, expect=200)

    team.first.agree(team.instance, SECRET, expect=400)
    team.second.api.put(team.route, begun, expect=409)
    assert "connect it again" in team.ask(team.first)
    assert team.hosted.control("elsewhere")["asked"] == 0
    team.connect(team.first)
    assert team.whoami(team.first) == "one"


def test_a_client_from_the_spec_and_metadata_with_no_challenge(daemon, team):
    team.control(quiet=True)
    team.create("registered", oauth={"client_id": "by-hand", "client_secret": "${secret:CLIENT}",
                                     "scope": "mcp offline_access"})
    body = team.consent(team.first, "one")
    assert "no secret CLIENT" in team.first.api.put(team.route, body, expect=404).text
    daemon.cli("secret", "set", "--workspace", team.id, "CLIENT", input=CLIENT_SECRET)
    team.first.api.put(team.route, body, expect=200)
    assert team.whoami(team.first) == "one"


def test_a_client_from_the_spec_is_shown_only_to_its_issuer(team):
    other = f"{team.hosted.origin}/{team.id}"
    team.create(oauth={"client_id": "by-hand", "issuer": team.hosted.issuer})
    team.control(resource={"authorization_servers": [other]})
    assert f"{other}, and not the instance's oauth.issuer" in team.refusal()

    for named in ([other, team.hosted.issuer], [team.hosted.issuer + "/"]):
        team.control(resource={"authorization_servers": named})
        assert team.first.api.post(team.route, expect=200).json["state"]


def test_a_private_address_needs_a_grant_and_the_egress_policy_holds(daemon, outside, team):
    inner = outside.serve(PRIVATE, greet("inner"), name="inner.example.com")
    team.control(resource={"authorization_servers": [f"https://inner.example.com:{inner.port}"]})
    team.create()
    assert "operator's grant" in team.refusal() and inner.connections == 0
    wait_for(lambda: PRIVATE in daemon.api.get(f"/audit?instance={team.instance.id}").text,
             "the refusal in the audit log")
    team.grant(egress=f"public,{PRIVATE}:{inner.port}")
    team.refusal()  # it is no authorization server
    assert inner.connections == 1

    team.control(resource={})
    hosts = [urlsplit(url).netloc for url in (team.hosted.origin, team.hosted.issuer)]
    team.create(egress=hosts[:1])
    assert f"cannot reach {team.hosted.issuer}" in team.refusal()
    team.create(egress=hosts)
    assert team.connect(team.first)["lacks"] == []


def test_metadata_that_cannot_be_trusted_is_refused_by_name(team):
    team.create()
    own = {"authorization_servers": [f"{team.hosted.origin}/{team.id}"]}
    for resource, issuer, words in (
        ({"resource": f"{team.hosted.issuer}/{team.id}/mcp"}, {}, "another resource"),
        ({"resource": f"{team.hosted.origin}/{team.id}/m"}, {}, "another resource"),
        ({"authorization_servers": ["http://login.example.com"]}, {}, "https"),
        ({"authorization_servers": [team.hosted.origin]}, {}, "no OAuth metadata"),
        ({"padding": "x" * 300_000}, {}, "more than 256k"),
        (own, {"issuer": team.hosted.issuer}, "another issuer"),
        (own, {"authorization_endpoint": "javascript:alert(1)"}, "not an https URL"),
        (own, {"code_challenge_methods_supported": ["plain"]}, "S256"),
        (own, {}, f"/console/callback/{team.instance.id}, and put its id in oauth.client_id"),
    ):
        team.control(resource=resource, issuer=issuer)
        assert words in team.refusal()
    team.control(issuer={"registration_endpoint": f"{team.hosted.issuer}/reg"})
    team.first.api.post(team.route, expect=200)


@pytest.mark.parametrize("end", ["instance", "person"])
def test_a_step_that_hangs_allows_no_second_and_ends_with_its_owner(daemon, outside, team, end):
    hung_up = threading.Event()

    def keep_silent(connection):
        try:
            while connection.recv(4096):
                pass
        finally:
            hung_up.set()

    silent = outside.serve(PUBLIC, keep_silent, name="silent.example.com")
    team.control(resource={"authorization_servers": [f"https://silent.example.com:{silent.port}"]})
    team.create()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(team.first.api.post, team.route)
        wait_for(lambda: silent.connections)
        assert "already" in team.refusal(409)
        if end == "instance":
            team.instance.delete()
            assert waiting.result().status == 503
        else:
            daemon.cli("user", "rm", team.first.name)
            assert waiting.exception() or waiting.result().status == 401
    wait_for(lambda: hung_up.is_set() and not homes(daemon), "the sandbox and its uid to go")
