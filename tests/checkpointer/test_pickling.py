"""A single process's Checkpointer can be pickled before its first save."""

import pickle

from layerzero_ckpt import Checkpointer
from tests.rigs.stamped import load, stamped


def test_a_new_checkpointer_can_be_pickled(tmp_path):
    with pickle.loads(pickle.dumps(Checkpointer(tmp_path))) as saver:
        saver.save(1, stamped(1), state={"stamp": 1})
    assert load(tmp_path) == 1
