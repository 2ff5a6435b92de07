"""How the ranks of a group find rank 0: it listens, and leaves its address and a secret in the job's store.

Only the store's `set`, `add` and `get` are used, which torch_npu's store has too.
"""

from __future__ import annotations

import fcntl
import hmac
import json
import os
import resource
import secrets
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Protocol

from layerzero_ckpt.errors import CheckpointError
from layerzero_ckpt.messages import format_list

_SECRET_BYTES = 16
GREETING = struct.Struct(f"<{_SECRET_BYTES}sI")  # the first bytes that a rank sends: the secret, and its number
_ADDRESS_KEY = "address"
_READY_KEY = "ready"
_CONNECT_SECONDS = 10
_REFUSED_SECONDS = 120  # an address that is left over from an earlier start is replaced sooner
_SPARE_DESCRIPTORS = 1024
_SIOCGIFADDR = 0x8915
_REMEDY = "Set GLOO_SOCKET_IFNAME to a network interface on which the nodes reach each other."


class Store(Protocol):
    """What is needed of a torch.distributed store."""

    def set(self, key: str, value: str, /) -> None: ...

    def add(self, key: str, amount: int, /) -> int: ...

    def get(self, key: str, /) -> bytes: ...


class Host(NamedTuple):
    """Rank 0's side.

    Attributes:
        secret: What a rank of this job greets with.
        reply: What shows that rank that it has reached the right process.
    """

    listeners: list[socket.socket]
    secret: bytes
    reply: bytes

    def rank_of(self, greeting: bytes) -> int | None:
        """The rank that has sent this greeting. None for a stranger."""
        secret, rank = GREETING.unpack(greeting)
        return int(rank) if hmac.compare_digest(secret, self.secret) else None


def host(store: Store, size: int) -> Host:
    """On rank 0: listen for the other ranks, and tell them where."""
    _allow_descriptors(size)
    listeners = []
    for address in _own_addresses():
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with suppress(OSError):  # not an address of this machine
            listeners.append(socket.create_server((address, 0), family=family, backlog=size + 128))
    if not listeners:
        raise CheckpointError("Rank 0 has no network address to listen on.", remedy=_REMEDY)
    secret = secrets.token_bytes(_SECRET_BYTES)
    reply = secrets.token_bytes(_SECRET_BYTES)
    addresses = [listener.getsockname()[:2] for listener in listeners]
    store.set(_ADDRESS_KEY, json.dumps({"addresses": addresses, "secret": secret.hex(), "reply": reply.hex()}))
    store.add(_READY_KEY, 1)
    return Host(listeners, secret, reply)


def join(store: Store, rank: int, while_waiting: Callable[[], None]) -> socket.socket:
    """On any other rank: connect to rank 0. `while_waiting` is called now and then, and may raise to end the wait.

    Raises:
        CheckpointError: Rank 0 cannot be reached at any of its addresses.
    """
    pause = 0.001
    give_up_at = None
    while True:
        # A `get` before that would block all other users of the store.
        notice = json.loads(store.get(_ADDRESS_KEY)) if store.add(_READY_KEY, 0) else None
        # torchrun keeps one store over restarts. A notice that this rank has followed is an earlier attempt's.
        if notice and not store.add(followed := f"followed/{notice['reply']}/{rank}", 0):
            greeting = GREETING.pack(bytes.fromhex(notice["secret"]), rank)
            problems = []
            for address, port in notice["addresses"]:
                try:
                    connection = _connect((address, port), greeting, bytes.fromhex(notice["reply"]))
                except OSError as error:
                    problems.append(f"{address} port {port} ({error})")
                else:
                    store.add(followed, 1)
                    return connection
            give_up_at = give_up_at or time.monotonic() + _REFUSED_SECONDS
            if time.monotonic() > give_up_at:
                raise CheckpointError(f"Rank {rank} cannot reach rank 0 at {format_list(problems)}.", remedy=_REMEDY)
        while_waiting()
        time.sleep(pause)
        pause = min(1.5 * pause, 0.5)


def _connect(address: tuple[str, int], greeting: bytes, expected_reply: bytes) -> socket.socket:
    connection = socket.create_connection(address, timeout=_CONNECT_SECONDS)
    try:
        connection.sendall(greeting)
        with connection.makefile("rb", buffering=0) as stream:
            reply = b""
            while len(reply) < len(expected_reply) and (more := stream.read(len(expected_reply) - len(reply))):
                reply += more
        if not hmac.compare_digest(reply, expected_reply):
            raise ConnectionError("another program answers there")
        connection.sendall(b"\0")  # until it has this, rank 0 expects that the rank may give up and try again
    except BaseException:
        connection.close()
        raise
    return connection


def _own_addresses() -> list[str]:
    """That of the interface which is named for gloo, or else all that the job's settings and the host name give."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    addresses = _addresses_of_interface(interface) if interface else []
    if addresses:
        return addresses
    addresses = _addresses_of_interface(os.environ.get("HCCL_SOCKET_IFNAME", "").lstrip("="))
    names = (os.environ.get("MASTER_ADDR"), os.environ.get("HCCL_IF_IP"), socket.gethostname())
    for name in filter(None, names):
        with suppress(OSError):
            addresses += [str(info[4][0]) for info in socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)]
    return list(dict.fromkeys([*addresses, "127.0.0.1"]))


def _addresses_of_interface(name: str) -> list[str]:
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
        return [socket.inet_ntoa(answer[20:24])]
    with suppress(OSError), open("/proc/net/if_inet6") as table:
        rows = [line.split() for line in table]
        return [socket.inet_ntop(socket.AF_INET6, bytes.fromhex(row[0])) for row in rows if row[-1] == name]
    return []


def _allow_descriptors(size: int) -> None:
    """The usual soft limit is 1,024, and a job may have several coordinators."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * size + _SPARE_DESCRIPTORS if size > 64 else 0
    if hard != resource.RLIM_INFINITY:
        if hard < size:
            raise CheckpointError(f"Rank 0 needs a socket for each of {size} ranks.", remedy="Raise `ulimit -n`.")
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
