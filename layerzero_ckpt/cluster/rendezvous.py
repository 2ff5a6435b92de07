"""Let ranks find each other: a rank that listens leaves its addresses and a secret in the job's store.

Only the store's `set`, `add` and `get` are used, which torch_npu's store has too.
"""

from __future__ import annotations

import errno
import fcntl
import hmac
import json
import os
import re
import resource
import secrets
import socket
import struct
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from layerzero_ckpt.errors import CheckpointError, UsageError
from layerzero_ckpt.messages import format_list

PORTS_VARIABLE = "LAYERZERO_CKPT_PORTS"
REMEDY = (
    "Set GLOO_SOCKET_IFNAME to a network interface on which the nodes reach each other, "
    f"and {PORTS_VARIABLE} to ports that their firewall lets through."
)
_SECRET_BYTES = 16
GREETING = struct.Struct(f"<{_SECRET_BYTES}sI32s")  # the first bytes that a caller sends: secret, rank and topic
_RANK_0_KEY = "address"
_CONNECT_SECONDS = 10
_REFUSED_SECONDS = 120  # an address that is left over from an earlier start is replaced sooner
_IDLE_SECONDS = 240
_SPARE_DESCRIPTORS = 1024
_SIOCGIFADDR = 0x8915

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()  # all of this process, for a fork to close


class Store(Protocol):
    """Name the methods that are needed of a torch.distributed store."""

    def set(self, key: str, value: str, /) -> None: ...

    def add(self, key: str, amount: int, /) -> int: ...

    def get(self, key: str, /) -> bytes: ...


class Notice(NamedTuple):
    """Tell callers how to reach a rank.

    Attributes:
        addresses: Each with its port, in the order in which to try them.
        secret: What a caller greets with, in hex.
        reply: What shows the caller that it has reached the right process, in hex.
    """

    addresses: list[tuple[str, int]]
    secret: str
    reply: str


class Listener(NamedTuple):
    """Hold a rank's listening sockets, and the notice that leads to them."""

    sockets: list[socket.socket]
    notice: Notice

    def check(self, greeting: bytes) -> tuple[int, bytes]:
        """Return the rank and the topic of a greeting. Raise `PermissionError` for a stranger's."""
        secret, rank, topic = GREETING.unpack(greeting)
        if not hmac.compare_digest(secret, bytes.fromhex(self.notice.secret)):
            raise PermissionError("the caller is no rank of this job")
        return rank, topic.rstrip(b"\0")


def listen(store: Store, key: str, size: int, route: str | None = None) -> Listener:
    """Listen for up to `size` ranks, and leave a notice under `key`. `route` is this rank's address towards rank 0."""
    sockets = []
    for address in _own_addresses(route):
        if server := _bind(address, backlog=size + 128):
            _sockets.add(server)
            sockets.append(server)
    if not sockets:
        raise CheckpointError("This rank has no network address to listen on.", remedy=REMEDY)
    addresses = [server.getsockname()[:2] for server in sockets]
    notice = Notice(addresses, secret=secrets.token_hex(_SECRET_BYTES), reply=secrets.token_hex(_SECRET_BYTES))
    store.set(key, json.dumps(notice._asdict()))
    store.add(f"{key}/ready", 1)
    return Listener(sockets, notice)


def read_notice(store: Store, key: str) -> Notice | None:
    """Return the notice under a key, or None if there is none yet."""
    if not store.add(f"{key}/ready", 0):  # a `get` would block all other users of the store until then
        return None
    return Notice(**json.loads(store.get(key)))


def host(store: Store, size: int) -> Listener:
    """Listen on rank 0 for all other ranks."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and hard < size:
        raise CheckpointError(f"Rank 0 needs a socket for each of {size} ranks.", remedy="Raise `ulimit -n`.")
    raise_descriptor_limit(size)
    return listen(store, _RANK_0_KEY, size)


def join(store: Store, rank: int, while_waiting: Callable[[], None]) -> tuple[socket.socket, Notice]:
    """Connect to rank 0. `while_waiting` is called now and then, and may raise to end the wait.

    Raises:
        CheckpointError: Rank 0 cannot be reached at any of its addresses.
    """
    _allowed_ports()  # a bad setting stops every rank, and not only rank 0
    pause = 0.001
    give_up_at = None
    while True:
        notice = read_notice(store, _RANK_0_KEY)
        # torchrun keeps one store over restarts. A notice that this rank has followed is an earlier attempt's.
        if notice and not store.add(followed := f"followed/{notice.reply}/{rank}", 0):
            try:
                connection = dial(notice, rank)
            except OSError as error:
                give_up_at = give_up_at or time.monotonic() + _REFUSED_SECONDS
                if time.monotonic() > give_up_at:
                    raise CheckpointError(f"Rank {rank} cannot reach rank 0 at {error}.", remedy=REMEDY) from None
            else:
                store.add(followed, 1)
                return connection, notice
        while_waiting()
        time.sleep(pause)
        pause = min(1.5 * pause, 0.5)


def dial(notice: Notice, rank: int, topic: bytes = b"") -> socket.socket:
    """Connect to the first address of a notice at which its rank answers.

    Raises:
        TimeoutError: Some address gave no answer, so another try may work.
        ConnectionError: All addresses refused.
    """
    greeting = GREETING.pack(bytes.fromhex(notice.secret), rank, topic)
    problems = []
    error_class: type[OSError] = ConnectionError
    for address, port in notice.addresses:
        try:
            return _greet((address, port), greeting, bytes.fromhex(notice.reply))
        except OSError as error:
            problems.append(f"{address} port {port} ({error})")
            if isinstance(error, TimeoutError):
                error_class = TimeoutError
    raise error_class(format_list(problems))


def prepare(connection: socket.socket) -> None:
    """Set the options of a new connection, and have a fork close it."""
    _sockets.add(connection)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a firewall may drop what idles between saves
    if hasattr(socket, "TCP_KEEPIDLE"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _IDLE_SECONDS)


def raise_descriptor_limit(size: int) -> None:
    """Allow this process a few sockets for each of `size` ranks. The usual soft limit is 1,024."""
    if size <= 64:
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * size + _SPARE_DESCRIPTORS
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _greet(address: tuple[str, int], greeting: bytes, expected_reply: bytes) -> socket.socket:
    connection = socket.create_connection(address, timeout=_CONNECT_SECONDS)
    try:
        prepare(connection)
        connection.sendall(greeting, socket.MSG_NOSIGNAL)
        reply = b""
        while len(reply) < len(expected_reply) and (more := connection.recv(len(expected_reply) - len(reply))):
            reply += more
        if not hmac.compare_digest(reply, expected_reply):
            raise ConnectionError("another program answers there")
        connection.sendall(b"\0", socket.MSG_NOSIGNAL)  # confirms that this rank will not try again
    except BaseException:
        connection.close()
        raise
    return connection


def _bind(address: str, backlog: int) -> socket.socket | None:
    """Listen on the first free port that is allowed. Return None if the address is not this machine's."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    for port in _allowed_ports():
        try:
            return socket.create_server((address, port), family=family, backlog=backlog)
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                return None
    raise CheckpointError(
        f"No port is free at {address}, with {PORTS_VARIABLE}={os.environ.get(PORTS_VARIABLE, '')}.",
        remedy="Give a range with a port for each rank of a node, and one more.",
    )


def _allowed_ports() -> Sequence[int]:
    setting = os.environ.get(PORTS_VARIABLE)
    if not setting:
        return [0]  # the kernel chooses
    if match := re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", setting):
        first = int(match[1])
        last = int(match[2] or first)
        if 0 < first <= last <= 65535:
            return range(first, last + 1)
    raise UsageError(f"{PORTS_VARIABLE} must be a port or a range of ports, such as 29600-29616, not {setting!r}.")


def _own_addresses(route: str | None) -> list[str]:
    """List the address of the interface that is named for gloo, or else all that the job's settings lead to."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    if interface and (addresses := _addresses_of_interface(interface)):
        return addresses
    addresses = _addresses_of_interface(os.environ.get("HCCL_SOCKET_IFNAME", "").lstrip("="))
    names = (os.environ.get("MASTER_ADDR"), os.environ.get("HCCL_IF_IP"), socket.gethostname(), route)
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


def _close_in_fork() -> None:
    """Close a forked child's copies of the sockets, which would hide the parent's death from the other ranks."""
    for each in _sockets:
        each.close()


os.register_at_fork(after_in_child=_close_in_fork)
