"""The real pretrain() on separate hosts under torchrun, while hosts die with their disks at random moments.

It runs with ALL_GROUPS=1. HOSTS=3 HOST_KILLS=10 HOST_SEED=1 make a longer test of it.
HOST_FOLDERS=1 does without namespaces.
"""

import ast
import os
import random
import re
import time
import warnings

import pytest

from tests.megatron.support import DISTOPT
from tests.rigs.hosts import Hosts, can_make_namespaces
from tests.rigs.server import EXAMPLE, ROOT

NODES = int(os.environ.get("HOSTS", 2))
KILLS = int(os.environ.get("HOST_KILLS", 1))
STEPS = 15 * KILLS + 15
MODEL = f"{DISTOPT} --num-layers 2 --global-batch-size {2 * NODES} --train-iters {STEPS}"
TIERS = """
    --save-interval 8 --async-save --non-persistent-save-interval 1 --non-persistent-ckpt-type local
    --non-persistent-local-ckpt-dir local --replication --replication-factor 2
"""
SECONDS_FOR_A_START = 240
LOSSES = re.compile(r"rank (\d+) step (\d+) losses (\[.*\])")
SAVED = re.compile(r"Saved iteration (\d+)")


def text_of(hosts):
    return "\n".join(log.read_text(errors="replace") for log in sorted(hosts.folder.glob("host*.log")))


def highest(pattern, text):
    return max(map(int, re.findall(pattern, text)), default=0)


def wait_until(condition, hosts):
    deadline = time.monotonic() + SECONDS_FOR_A_START
    while not condition():
        assert time.monotonic() < deadline, text_of(hosts)[-8000:]
        time.sleep(0.01)


@pytest.mark.exhaustive
@pytest.mark.skipif("MEGATRON_VERSION" in os.environ, reason="the hosts run the installed Megatron")
def test_losses_are_bit_equal_though_hosts_die_and_come_back_empty(megatron, tmp_path):
    unbroken = megatron.run(MODEL, NODES)
    chance = random.Random(os.environ.get("HOST_SEED", "0"))
    arguments = f"-m tests.rigs.host_job {MODEL} {TIERS} --save {tmp_path}/root --load {tmp_path}/root".split()
    environment = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, EXAMPLE)))}
    namespaces = "HOST_FOLDERS" not in os.environ and can_make_namespaces()
    if not namespaces:
        warnings.warn("No namespaces: each host is a folder.", stacklevel=1)

    def start_host():
        host = hosts.add()
        host.start(NODES, 3 * KILLS, arguments, environment)
        return host

    with Hosts(tmp_path, namespaces=namespaces) as hosts:
        running = [start_host() for _ in range(NODES)]
        acknowledged = [0]
        for kill in range(KILLS):
            target = acknowledged[-1] + chance.randint(3, 10)
            wait_until(lambda: highest(SAVED, text_of(hosts)) >= target, hosts)  # noqa: B023
            time.sleep(chance.uniform(0, 0.15))
            # The first to die is the host of rank 0.
            victims = [host for host in running if kill or "rank 0 step" in host.log.read_text()]
            victim = chance.choice(victims)
            acknowledged.append(highest(SAVED, text_of(hosts)))
            victim.destroy()
            running[running.index(victim)] = start_host()
        wait_until(lambda: all(host.torchrun.poll() is not None for host in running), hosts)
        text = text_of(hosts)
        assert [host.torchrun.returncode for host in running] == [0] * NODES, text[-8000:]
        if namespaces:
            assert not list(running[0].disk.iterdir()) and b"run_" in running[0].namespace.run(
                f"ls {victim.disk}/local"
            )

    resumed = sorted({int(step) for step in re.findall(r"Taking iteration (\d+) from the local tier", text)})
    assert len(resumed) == KILLS and all(start >= saved for start, saved in zip(resumed, acknowledged[1:])), resumed
    assert "Fetching from other nodes" in text
    assert "The local save is lost" not in text
    seen = set()
    for rank, step, losses in LOSSES.findall(text):
        assert ast.literal_eval(losses) == unbroken.ranks[int(rank)].losses[int(step)], (rank, step)
        seen.add((int(rank), int(step)))
    assert len(seen) == NODES * STEPS
