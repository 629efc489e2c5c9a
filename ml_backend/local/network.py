"""Addresses and ports of the two local servers."""

import errno
import ipaddress
import socket

import psutil

from ml_backend.errors import BfalError

LOOPBACK = "127.0.0.1"


def resolve_host(host: str) -> str:
    """Resolve `host` to an IPv4 address, since Label Studio calls backends over IPv4 only."""
    try:
        return socket.gethostbyname(host)
    except OSError, UnicodeError:
        raise BfalError(f"--host {host} is not an IPv4 address or a name of this machine") from None


def get_local_address(host: str) -> str:
    """Return the address at which this machine reaches a server that listens on `host`."""
    return LOOPBACK if ipaddress.ip_address(host).is_unspecified else host


def list_shared_addresses(host: str) -> list[str]:
    """Return the addresses at which other machines may reach a server that listens on `host`.

    These are IP addresses, because other machines often cannot resolve this one's host name.
    """
    addresses = [host]
    if ipaddress.ip_address(host).is_unspecified:
        statistics = psutil.net_if_stats()
        addresses = [
            entry.address
            for interface, entries in psutil.net_if_addrs().items()
            if interface in statistics and statistics[interface].isup
            for entry in entries
            if entry.family == socket.AF_INET
        ]
    return [address for address in addresses if not ipaddress.ip_address(address).is_loopback]


def check_port_free(host: str, port: int, flag: str) -> int:
    """Return `port`, or any free port for 0. If it is in use, raise BfalError naming `flag`."""
    try:
        with socket.create_server((host, port)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise BfalError(f"port {port} is in use: choose another with {flag}") from None
        raise BfalError(f"cannot listen on {host}:{port}: {error.strerror}") from None


def list_subnets_except(address: str) -> list[str]:
    """Return CIDR blocks that cover all IPv4 and IPv6 addresses except the IPv4 `address`."""
    subnets = ipaddress.IPv4Network("0.0.0.0/0").address_exclude(ipaddress.IPv4Network(address))
    return [*map(str, subnets), "::/0"]
