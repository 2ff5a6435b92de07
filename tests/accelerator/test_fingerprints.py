"""A fingerprint is the CRC-32 of a tensor's bytes, wherever it is computed. The oracle is the standard library's."""

import zlib

import pytest
import torch

from layerzero_ckpt.tensors.fingerprints import fingerprints
from optim_state.mode import DerivedTensor
from tests.rigs.npu import on_npu


def crc_of(tensor):
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    return zlib.crc32(plain.view(-1).view(torch.uint8).numpy())


def assert_all_are_crcs(device):
    def random(*shape, dtype=torch.float32):
        return torch.randn(shape, dtype=dtype).to(device)

    tensors = [
        random(17_000_001),  # more than a batch
        random(3001, 3001).T,
        random(8, 16, 50, 50).to(memory_format=torch.channels_last),
        random(8, 16, 50, 50),
        random(700_001, dtype=torch.bfloat16),  # no whole number of words
        random(700_002, dtype=torch.bfloat16)[1:],
        *(random(91_640) for _ in range(200)),  # two batches, of rows that are just long enough to shorten
        *(random(1000) for _ in range(200)),
        random(9, 10)[1::2, 3:],
        random(5, dtype=torch.complex64).conj(),
        random(5, dtype=torch.complex64).conj().imag,
        random(3) > 0,
        random(1).expand(7),
        torch.nn.Parameter(random()),
        random(0, 3),
        torch.arange(1000),
    ]
    expected = [crc_of(tensor) for tensor in tensors]
    assert fingerprints(tensors) == expected
    assert [crc_of(tensor) for tensor in tensors] == expected, "a tensor was changed"
    for source in (tensors[0], tensors[3]):
        assert fingerprints([DerivedTensor(source, [source.contiguous()], torch.neg)]) == [crc_of(-source)]


def test_on_the_host():
    assert_all_are_crcs("cpu")


def assert_all_are_crcs_on_the_device():
    assert_all_are_crcs(torch.accelerator.current_accelerator())


@pytest.mark.slow
@pytest.mark.accelerator
def test_on_a_device(accelerator):
    accelerator.call(1, assert_all_are_crcs_on_the_device)


@pytest.mark.parametrize(("form", "most_mib"), [("plain", 64), ("strided", 64), ("tiled", 128), ("small", 64)])
@on_npu()
def test_little_leaves_the_device_and_its_extra_memory_is_bounded(form, most_mib):
    import torch_npu

    def tensors():
        for _ in range(2):
            tensor = torch.randn(8192, 4096).to("npu")
            if form == "tiled":
                yield torch_npu.npu_format_cast(tensor, torch_npu.FRACTAL_Z_3D)
            elif form == "small":
                yield from tensor.split(4)
            else:
                yield tensor.T if form == "strided" else tensor

    live = list(tensors())
    expected = [crc_of(tensor) for tensor in live]
    torch.npu.synchronize()
    with torch_npu.metered() as spent:
        assert fingerprints(live) == expected
    assert spent["extra device bytes"] <= (most_mib + 2) << 20, spent
    assert spent["pageable bytes to host"] + spent["pinned bytes to host"] < (256 << 20) / 50, spent
    assert spent["blocking copies to host"] <= 4, spent
