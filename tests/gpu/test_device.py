"""The driver layer and the hash kernel. These need only cuda-bindings, cuda-core and NVRTC."""

import numpy as np
import pytest

import engram_deploy as ed
from engram_deploy.models.hashing import Hasher
from engram_deploy.plugins.kernel import HashKernel
from engram_deploy.runtimes.backends.base import Buffer
from engram_deploy.runtimes.backends.device import DeviceMemory
from engram_deploy.runtimes.backends.device_call import CallMemory, DeviceCall
from tests.plugins.hash_cases import exact_rows, random_spec


def free_bytes(device):
    with device.current():
        device.synchronize()
        return device.call("cuMemGetInfo")


def test_memory_starts_at_zero_and_is_freed(device):
    memory, host = DeviceMemory(device, 1 << 28), np.ones(1 << 28, np.uint8)
    with device.current():
        device.download(host, memory.address)
    before = free_bytes(device)
    assert not host.any()
    del memory
    assert free_bytes(device) > before


def test_too_much_memory_is_a_clear_error(device):
    with pytest.raises(ed.BackendError, match="out of memory"):
        DeviceMemory(device, 2 * device.total_memory)


@pytest.mark.parametrize("captured", [False, True], ids=["launched", "replayed"])
@pytest.mark.parametrize("seed", range(4))
def test_the_kernel_is_bit_exact(device, seed, captured):
    spec, ids = random_spec(seed, vocab_size=2**40, largest_prime=2**40, pad_id=-100)
    hasher, kernel = Hasher(spec), HashKernel(device)
    arrays = {"ids": ids, "m": hasher.multipliers, "p": hasher.primes, "o": hasher.offsets}
    inputs = [Buffer(name, "int64", array.shape) for name, array in arrays.items()]
    outputs = [Buffer("rows", "int64", (3, 50, 5))]
    call = DeviceCall(CallMemory(device), inputs, outputs, captured)
    *addresses, rows = (call.binding(buffer).address for buffer in inputs + outputs)

    def launch():
        kernel.launch(addresses, [3, 50, spec.span, 5], rows, device.stream)

    call.graphs.append(launch)
    for step_ids in ids, ids[::-1] + 1:  # a replay must read the new ids
        for name, array in (arrays | {"ids": step_ids}).items():
            call.arrays[name][:] = array
        call.run()
        np.testing.assert_array_equal(call.arrays["rows"], exact_rows(spec, step_ids))
