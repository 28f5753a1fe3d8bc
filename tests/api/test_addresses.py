"""Which addresses count as public. Nothing here opens a socket."""

from ipaddress import ip_address

import pytest

from inkmill.api.addresses import AddressPolicy, is_loopback, is_public
from inkmill.infra.errors import Misconfigured

PRIVATE = """0.0.0.0 10.1.2.3 100.64.0.1 100.100.100.200 127.0.0.1 127.255.0.9 168.63.129.16 169.254.169.254
172.16.0.1 192.0.0.192 192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1
::ffff:127.0.0.1 ::ffff:a9fe:a9fe 64:ff9b::10.0.0.1 64:ff9b:1::1 2001::1 2002:7f00:1:: fc00::1 fd00:ec2::254
fe80::1 fe80::1%eth0 fec0::1 ff02::1"""


def test_private_and_special_addresses_are_not_public():
    assert [address for address in PRIVATE.split() if is_public(ip_address(address))] == []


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
