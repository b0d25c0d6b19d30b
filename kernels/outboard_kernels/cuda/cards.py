"""Which GPUs can be used, and what a typical one of each generation is like.

A compute capability is written as CUDA's architectures are: 90 is 9.0, or sm_90.
"""

import json

from outboard_kernels.backend import DeviceFailed

# This is Turing, as in a T4 or an RTX 20. CUDA 13 and cuDNN 9.11 have dropped earlier cards.
MIN_CAPABILITY = 75

# Each row has the multiprocessors, the threads and blocks of one, and a block's shared KiB.
_TYPICAL = {
    75: (40, 1024, 16, 64),  # T4
    80: (108, 2048, 32, 163),  # A100
    86: (82, 1536, 16, 99),  # RTX 3090
    89: (128, 1536, 24, 99),  # RTX 4090
    90: (132, 2048, 32, 227),  # H100
    100: (148, 2048, 32, 227),  # B200
    120: (170, 1536, 24, 99),  # RTX 5090
}


def require_supported(name: str, capability: int) -> None:
    if capability < MIN_CAPABILITY:
        raise DeviceFailed(
            f"{name} has compute capability {capability / 10}, and Outboard needs "
            f"{MIN_CAPABILITY / 10} or more: a T4, an RTX 20 or a later card"
        )


def typical_properties(capability: int) -> str:
    """Describe a typical card in cuDNN's JSON format. Its memory and clocks are an H100's."""
    generation = max(known for known in _TYPICAL if known <= capability)
    multiprocessors, threads, blocks, shared_kib = _TYPICAL[generation]
    return json.dumps(
        {
            "deviceName": f"sm_{capability}",
            "deviceVer": 10 * capability,
            "driverVer": 13000,
            "cudaDeviceId": 0,
            "pciDeviceId": 0,
            "isTccDriver": 0,
            "supportCoopLaunch": 1,
            "multiProcessorCount": multiprocessors,
            "maxThreadsPerSM": threads,
            "maxCtasPerSM": blocks,
            "maxRegistersPerSM": 1 << 16,
            "regsPerBlock": 1 << 16,
            "warpSize": 32,
            "maxThreadsPerBlock": 1024,
            "maxBlockSize": [1024, 1024, 64],
            "maxGridSize": [2**31 - 1, 65535, 65535],
            "maxSharedMemoryPerBlock": 48 << 10,
            "maxSharedMemoryPerBlockOptin": shared_kib << 10,
            "reservedSharedMemoryPerBlock": 1024 if capability >= 80 else 0,
            "totalGlobalMem": 80 << 30,
            "l2CacheSize": 50 << 20,
            "memoryBusWidth": 5120,
            "memClockRateKHz": 2_619_000,
            "smClockRateKHz": 1_980_000,
        }
    )
