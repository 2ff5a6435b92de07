"""Builds backend.cpp, once for each version of it and of torch, and loads it."""

import ctypes
import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

import torch

_CACHE = Path(__file__).parents[4] / ".cache/npu"


def _build() -> Path:
    source = Path(__file__).with_name("backend.cpp")
    torch_folder = Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + f"{torch.__version__} {torch_folder}".encode()).hexdigest()[:16]
    target = _CACHE / f"backend-{key}.so"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with open(_CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            partial = target.with_suffix(".partial")
            command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O0", "-shared", "-fPIC", source, "-o", partial]
            command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
            command += [f"-I{torch_folder}/include", f"-L{torch_folder}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(command, check=True, timeout=600)
            partial.rename(target)
    return target


native = ctypes.PyDLL(str(_build()))  # keeps the GIL: these calls are short
native.npu_current_stream.restype = ctypes.c_long
native.npu_next_freed.restype = ctypes.c_bool
