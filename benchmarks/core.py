"""Measures how graph length scales, and the memory that a very large transfer takes."""

import resource
import time

import numpy as np
import psutil

import outboard as ob


def chain_seconds(ws: ob.Workspace, length: int) -> tuple[float, float]:
    """Seconds for the first call of a differentiated chain, and for a later one."""

    @ws.function
    def chain(x: ob.Tensor) -> ob.Tensor:
        y = x
        for _ in range(length // 2):
            y = ob.sin(y) + x
        return ob.grad(y.sum(), x)

    times = []
    for _ in range(4):
        start = time.perf_counter()
        chain(np.ones(16, np.float32))
        times.append(time.perf_counter() - start)
    return times[0], min(times[1:])


def peak_bytes(process: psutil.Process) -> int:
    with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024


def main() -> None:
    with ob.embedded() as client:
        ws = client.workspace("benchmark")
        chain_seconds(ws, 100)
        short, long = chain_seconds(ws, 1000), chain_seconds(ws, 10_000)
        for label, a, b in zip(("first call", "later call"), short, long, strict=True):
            print(f"{label}: 1,000 operators {a:.4f} s, 10,000 {b:.4f} s, ratio {b / a:.1f}")

    with ob.embedded() as client:
        ws, size = client.workspace("benchmark"), 2**31 + 1
        start = time.perf_counter()
        ws.feed("large", np.ones(size, np.uint8))
        middle = time.perf_counter()
        ws.fetch("large")
        print(f"2**31 + 1 bytes: fed in {middle - start:.1f} s, ", end="")
        print(f"fetched in {time.perf_counter() - middle:.1f} s")
        ours = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        theirs = peak_bytes(psutil.Process().children()[0])
        print(f"peak memory over its size: client {ours / size:.2f}, server {theirs / size:.2f}")


if __name__ == "__main__":
    main()
