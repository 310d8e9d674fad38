"""Pulls as a default daemon makes them: by DNS, with the system's CAs, to other machines."""

import functools
import subprocess
from pathlib import Path

import pytest

from harness import host
from harness.images import pulled, refused_pull
from harness.oci import Image, Layer, file
from harness.outside import HOST_PUBLIC, PRIVATE, PUBLIC, Proxy
from harness.registry import Reply, basic

IMAGE = Image(Layer(file("f")))


@pytest.fixture(scope="module")
def system_ca(outside, authority):
    """Installs the test's CA as update-ca-certificates would, in the /etc that `outside` lent."""
    directory = Path("/etc/ssl/certs")
    name = subprocess.check_output(["openssl", "x509", "-hash", "-noout", "-in", authority.path])
    (directory / f"{name.decode().strip()}.0").write_bytes(authority.path.read_bytes())
    with open(directory / "ca-certificates.crt", "ab") as bundle:
        bundle.write(authority.path.read_bytes())


@pytest.fixture
def serve(outside, system_ca, authority, make_mock):
    def start(name, address, port=443):
        outside.dns.records[name] = [address]
        make = functools.partial(make_mock, authority.issue(name, f"DNS:{name}"), name=name,
                                 address=address, port=port)
        return make() if address == HOST_PUBLIC else outside.there(make)

    return start


def test_a_short_name_is_pulled_from_docker_hub(serve, make_daemon, authority):
    hub = serve("registry-1.docker.io", PUBLIC)
    hub.push("library/node", IMAGE, "latest")
    assert pulled(make_daemon(), "node")["reference"] == "docker.io/library/node:latest"

    unrelated, _ = authority.issue("unrelated", "DNS:unrelated.test", signed=False)
    daemon = make_daemon(BULKHEAD_REGISTRY_CA=unrelated)
    pulled(daemon, "node")
    assert "cannot reach nowhere.test" in refused_pull(daemon, "nowhere.test/app")


def test_names_resolve_on_a_host_that_leaves_them_to_a_daemon(serve, make_daemon, scratch):
    reference = serve("resolved.test", PUBLIC, 5002).push("app", IMAGE)
    (scratch / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files resolve\n")
    host.bind(scratch / "nsswitch.conf", "/etc/nsswitch.conf")
    try:
        pulled(make_daemon(), reference)
    finally:
        subprocess.run(["umount", "/etc/nsswitch.conf"], check=True)


def test_only_public_addresses_are_dialled_at_every_step(serve, make_daemon):
    public = serve("public.test", PUBLIC)
    inner, own = serve("inner.test", PRIVATE), serve("own.test", HOST_PUBLIC)
    daemon = make_daemon()
    reference = public.push("app", IMAGE)
    pulled(daemon, reference)
    for closed in (inner, own):
        assert "not a public one" in refused_pull(daemon, closed.push("app", IMAGE))
        for reply in (Reply(302, headers={"Location": closed.url}),
                      Reply(401, headers={"WWW-Authenticate": f'Bearer realm="{closed.url}/"'})):
            public.hook = lambda request, reply=reply: reply
            assert "not a public one" in refused_pull(daemon, reference)
        assert not closed.requests
    pulled(make_daemon(BULKHEAD_EGRESS_PRIVATE=f"{PRIVATE}/32"), inner.push("app", IMAGE))


def test_a_proxy_is_used_unless_no_proxy_names_the_registry(outside, serve, make_daemon):
    far, near = serve("far.test", PUBLIC, 5000), serve("near.test", PUBLIC, 5001)
    del outside.dns.records["far.test"]
    proxy = Proxy(basic("user", "p@ss"))
    proxy.routes[far.host] = (PUBLIC, 5000)
    port = outside.serve("127.0.0.1", proxy, host.free_port()).port
    daemon = make_daemon(HTTPS_PROXY=f"http://user:p%40ss@127.0.0.1:{port}", NO_PROXY="near.test")

    pulled(daemon, far.push("app", IMAGE))
    pulled(daemon, near.push("app", IMAGE))
    assert "not a public one" in refused_pull(daemon, f"{PRIVATE}/app")
    assert set(proxy.asked) == {far.host}
    message = refused_pull(daemon, "forbidden.test/app")
    assert "proxy refused" in message and "p%40ss" not in message
