"""The guard, against servers that these tests start: 127.0.0.1 stands for an allowed host, 127.0.0.2 not."""

import asyncio
import gzip
import itertools
import threading
import time
from ipaddress import ip_address

import pytest

from harness.receiver import Answer, Receiver
from harness.tls import certify
from inkmill.api.outbound import (
    AddressPolicy,
    DownloadTooLarge,
    Outbound,
    OutboundError,
    UrlRefused,
    is_loopback,
    is_public,
    parse_url,
)
from inkmill.infra.errors import Misconfigured

pytestmark = pytest.mark.anyio
ALLOWED, PRIVATE = ip_address("127.0.0.1"), ip_address("127.0.0.2")
POLICY = AddressPolicy([str(ALLOWED)])


@pytest.fixture
def allowed():
    server = Receiver()
    yield server
    server.close()


@pytest.fixture
def private(allowed):
    server = Receiver(str(PRIVATE), allowed.port)
    yield server
    server.close()
    assert not server.calls


@pytest.mark.parametrize(
    "host",
    ["127.0.0.1", "localhost", "127.1", "2130706433", "0x7f000001", "0177.0.0.1", "[::ffff:127.0.0.1]"],
)
async def test_no_spelling_of_loopback_is_reached_by_default(allowed, host):
    with pytest.raises(UrlRefused):
        await Outbound(AddressPolicy([])).download(f"http://{host}:{allowed.port}/", 100, 10)
    assert not allowed.calls


async def test_a_redirect_is_checked_like_the_first_url(allowed, private):
    url = allowed.serve("/", Answer(302, headers={"Location": private.url}))
    with pytest.raises(UrlRefused):
        await Outbound(POLICY).download(url, 100, 10)
    assert (await Outbound(POLICY).post(url, b"", {}, 10))[0] == 302


async def test_a_name_is_looked_up_once_and_checked_every_time(allowed, private):
    answers = iter([[ALLOWED], [PRIVATE], [ALLOWED, PRIVATE]])
    outbound, url = Outbound(POLICY, lambda host: next(answers)), f"http://fickle.test:{allowed.port}/"
    await outbound.post(url, b"", {}, 10)
    for _ in range(2):
        with pytest.raises(UrlRefused):
            await outbound.post(url, b"", {}, 10)
    assert [call.headers["host"] for call in allowed.calls] == [f"fickle.test:{allowed.port}"]


async def test_a_name_that_is_slow_to_resolve_delays_no_other(allowed):
    answered = threading.Event()

    def resolve(host):
        if host == "slow.test":
            answered.wait()
        return [ALLOWED]

    outbound = Outbound(POLICY, resolve)
    slow = [asyncio.create_task(outbound.check(parse_url("http://slow.test"))) for _ in range(200)]
    await asyncio.sleep(0)
    slow.pop().cancel()
    try:
        assert (await outbound.post(f"http://quick.test:{allowed.port}/", b"", {}, 10))[0] == 200
    finally:
        answered.set()
    assert await asyncio.gather(*slow) == [[ALLOWED]] * 199


async def test_https_is_verified_against_the_name_and_not_the_address(tmp_path, monkeypatch):
    server = Receiver(tls=certify("right.test", tmp_path / "ca.pem"))
    server.serve("/", b"picture")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    outbound = Outbound(POLICY, lambda host: [ALLOWED])
    assert await outbound.download(f"https://right.test:{server.port}/", 100, 10) == b"picture"
    with pytest.raises(OutboundError, match="certificate"):
        await outbound.download(f"https://wrong.test:{server.port}/", 100, 10)
    server.close()


async def test_a_password_in_the_url_is_sent_to_that_url_alone(allowed):
    allowed.serve("/", Answer(302, headers={"Location": f"{allowed.url}/next", "Set-Cookie": "a=b"}))
    await Outbound(POLICY).download(f"http://me:pw@127.0.0.1:{allowed.port}/", 100, 10)
    assert [call.headers.get("authorization") for call in allowed.calls] == ["Basic bWU6cHc=", None]
    assert "cookie" not in allowed.calls[1].headers


@pytest.mark.parametrize(
    "answer",
    [
        Answer(body=bytes(5001)),
        Answer(body=itertools.repeat(bytes(1000))),
        Answer(body=gzip.compress(bytes(1_000_000)), headers={"Content-Encoding": "gzip"}),
    ],
    ids=["declared", "endless", "compressed"],
)
async def test_a_download_stops_at_the_limit(allowed, answer):
    with pytest.raises(DownloadTooLarge):
        await Outbound(POLICY).download(allowed.serve("/", answer), 5000, 10)


def drip():
    while True:
        time.sleep(0.05)
        yield b"."


async def test_a_server_that_drips_loops_or_breaks_off_is_named_for_it(allowed):
    cases = {
        "within 0.5 s": Answer(body=drip()),
        "redirects more": Answer(302, headers={"Location": "/"}),
        "incomplete": Answer(body=b"half", headers={"Content-Length": 8}),
    }
    for words, answer in cases.items():
        with pytest.raises(OutboundError, match=words):
            await Outbound(POLICY).download(allowed.serve("/", answer), 5000, 0.5 if "0.5" in words else 10)


SPECIAL = """0.0.0.0 10.1.2.3 100.64.0.1 100.100.100.200 127.0.0.1 127.255.0.9 168.63.129.16 169.254.169.254
172.16.0.1 192.0.0.192 192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1
::ffff:127.0.0.1 ::ffff:a9fe:a9fe 64:ff9b::10.0.0.1 64:ff9b:1::1 2001::1 2002:7f00:1:: fc00::1 fd00:ec2::254
fe80::1 fe80::1%eth0 fec0::1 ff02::1"""


def test_private_and_special_addresses_are_not_public():
    assert [address for address in SPECIAL.split() if is_public(ip_address(address))] == []


@pytest.mark.parametrize("address", ["8.8.8.8", "172.32.0.1", "2606:4700::1", "64:ff9b::8.8.8.8"])
def test_ordinary_addresses_are_public(address):
    assert is_public(ip_address(address))


def test_the_operator_may_allow_hosts_and_networks():
    policy = AddressPolicy(["10.1.0.0/16", "Hooks.Internal.", "[::1]"])
    allowed = [("a", "10.1.9.9"), ("a", "::ffff:10.1.9.9"), ("hooks.internal", "192.168.0.1"), ("a", "::1")]
    refused = [("a", "10.2.0.1"), ("evil.hooks.internal", "192.168.0.1"), ("a", "127.0.0.1")]
    assert all(policy.permits(host, ip_address(address)) for host, address in allowed)
    assert not any(policy.permits(host, ip_address(address)) for host, address in refused)


@pytest.mark.parametrize("entry", ["http://hooks", "hooks:8080", "*.internal", "10.0.0.0/99"])
def test_an_entry_that_could_never_match_is_refused(entry):
    with pytest.raises(Misconfigured, match="--allow-private-hosts"):
        AddressPolicy([entry])


def test_loopback_is_judged_by_spelling():
    assert all(map(is_loopback, ["localhost", "LOCALHOST.", "app.localhost", "127.0.0.9", "[::1]"]))
    assert not any(map(is_loopback, ["0.0.0.0", "::", "", "localhost.evil.test", "127.0.0.1.evil.test"]))
