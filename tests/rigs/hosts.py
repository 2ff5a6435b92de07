"""Separate hosts on one machine, each of which runs its own torchrun.

A host is a network namespace and a mount namespace, with a tmpfs for its disk. All are joined to a bridge in a further
namespace, and to nothing else. No namespace has a name: each ends with its last process. Where namespaces cannot be
made, a host is a folder and a torchrun on loopback.
"""

import contextlib
import itertools
import os
import shutil
import subprocess
import sys

import psutil

_STORE = """
import sys, time, torch.distributed as dist
store = dist.TCPStore(sys.argv[1], 0, is_master=True, wait_for_workers=False)
print(store.port, flush=True)
sys.stdin.read()
"""
_TRIAL = "ip link add name one type veth peer name two && ip link add name hub type bridge && mount -t tmpfs disk /mnt"


def can_make_namespaces():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return False
    return subprocess.run(["unshare", "--net", "--mount", "sh", "-c", _TRIAL], capture_output=True).returncode == 0


class Namespace:
    """Kept alive by a process that waits for the end of its input, so it cannot outlive the test."""

    def __init__(self):
        command = ["unshare", "--net", "--mount", "sh", "-c", "ip link set lo up && echo ready && cat"]
        self.keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.keeper.stdout.readline() == b"ready\n"
        self.enter = ["nsenter", f"--target={self.keeper.pid}", "--net", "--mount"]

    def run(self, script):
        return subprocess.run([*self.enter, "sh", "-ec", script], check=True, capture_output=True, timeout=30).stdout

    def close(self):
        self.keeper.communicate(timeout=30)


class Hosts:
    """A context manager. The store of torchrun's rendezvous is outside the hosts, so that any of them may die."""

    def __init__(self, folder, *, namespaces):
        self.folder = folder
        self._numbers = itertools.count(2)
        self._hosts = []
        self.hub = Namespace() if namespaces else None
        self.address = "10.0.0.1" if namespaces else "127.0.0.1"
        if self.hub:
            self.hub.run("ip link add name hub type bridge; ip addr add 10.0.0.1/16 dev hub; ip link set hub up")
        command = [*(self.hub.enter if self.hub else []), sys.executable, "-c", _STORE, self.address]
        self._store = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.port = int(self._store.stdout.readline())

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for host in self._hosts:
            host.destroy()
        self._store.kill()
        self._store.communicate()
        if self.hub:
            self.hub.close()

    def add(self):
        """A new host with an empty disk."""
        self._hosts.append(Host(self, next(self._numbers)))
        return self._hosts[-1]


class Host:
    def __init__(self, hosts, number):
        self._hosts = hosts
        self.log = hosts.folder / f"host{number}.log"
        self.torchrun = None
        self.namespace = Namespace() if hosts.hub else None
        # Under namespaces every host has its disk at the same path, where it sees only its own.
        self.disk = hosts.folder / ("disk" if self.namespace else f"disk{number}")
        self.disk.mkdir(exist_ok=True)
        self.address = f"10.0.{number // 200}.{number % 200 + 2}" if self.namespace else "127.0.0.1"
        if self.namespace:
            pid = self.namespace.keeper.pid
            hosts.hub.run(f"ip link add name port{number} master hub up type veth peer name eth0 netns {pid}")
            self.namespace.run(f"ip addr add {self.address}/16 dev eth0; ip link set eth0 up")
            self.namespace.run(f"mount -t tmpfs disk {self.disk}")

    def start(self, nodes, restarts, arguments, environment):
        """Start torchrun, with the disk as its working folder."""
        quick = "is_host=0,keep_alive_interval=1,keep_alive_max_attempt=4,last_call_timeout=1"
        command = [
            *(self.namespace.enter if self.namespace else []),
            *("env", f"--chdir={self.disk}", sys.executable, "-m", "torch.distributed.run"),
            *(f"--nnodes={nodes}", "--nproc-per-node=1", f"--max-restarts={restarts}", f"--local-addr={self.address}"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint={self._hosts.address}:{self._hosts.port}"),
            *("--rdzv-id=job", f"--rdzv-conf={quick}", *arguments),
        ]
        environment = {
            **os.environ,
            **environment,
            "GLOO_SOCKET_IFNAME": "eth0" if self.namespace else "lo",
            "TMPDIR": str(self.disk),
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # or gloo meets the addresses of an earlier attempt
        }
        with self.log.open("a") as log:
            self.torchrun = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def destroy(self):
        """Kill all its processes, and lose its disk."""
        if self.torchrun and self.torchrun.poll() is None:
            agent = psutil.Process(self.torchrun.pid)
            agent.suspend()  # so that it starts no new worker meanwhile
            workers = agent.children(recursive=True)
            for process in [agent, *workers]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.torchrun.wait()
        if self.namespace:
            self.namespace.close()
            self.namespace = None
        elif not self._hosts.hub:
            shutil.rmtree(self.disk, ignore_errors=True)
