import socket
from ipaddress import IPv4Address, ip_network
from types import SimpleNamespace

import psutil
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ml_backend.local.network import get_local_address, list_shared_addresses, list_subnets_except


@settings(derandomize=True, deadline=None)
@given(st.ip_addresses(v=4), st.ip_addresses())
@example(IPv4Address("127.0.0.1"), IPv4Address("127.0.0.2"))
def test_subnets_cover_every_address_except_the_backend(backend, other):
    subnets = [ip_network(subnet) for subnet in list_subnets_except(str(backend))]
    assert not any(backend in subnet for subnet in subnets)
    assert any(other in subnet for subnet in subnets) == (other != backend)


def test_local_and_shared_addresses_of_a_specific_host():
    assert get_local_address("127.0.0.1") == "127.0.0.1"
    assert list_shared_addresses("127.0.0.1") == []
    assert get_local_address("192.0.2.7") == "192.0.2.7"
    assert list_shared_addresses("192.0.2.7") == ["192.0.2.7"]


def test_unspecified_host_is_shared_on_every_active_interface(monkeypatch):
    addresses = {"lo": "127.0.0.1", "eth0": "192.0.2.7", "down": "192.0.2.8"}
    entries = {
        name: [SimpleNamespace(family=socket.AF_INET, address=address)]
        for name, address in addresses.items()
    }
    statistics = {name: SimpleNamespace(isup=name != "down") for name in addresses}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: statistics)
    assert get_local_address("0.0.0.0") == "127.0.0.1"
    assert list_shared_addresses("0.0.0.0") == ["192.0.2.7"]
