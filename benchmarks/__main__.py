"""The command: python -m benchmarks."""

import contextlib
import datetime
import signal
import sys
import tempfile
from pathlib import Path

import click

from benchmarks import machine
from benchmarks.bench import Bench, Options
from benchmarks.cases import CASES
from benchmarks.figures import Row
from benchmarks.precisions import PRECISIONS
from benchmarks.report import Report
from benchmarks.sizes import FULL, QUICK

_CPU_PEERS = ("eager", "rpc", "onnxruntime")
_PEERS = (*_CPU_PEERS, "cuda-graph", "compile")
_CORES_TO_EXPORT_MEANWHILE = 8


class _Several(click.Choice):
    """Some of the choices, with commas between them."""

    def convert(self, value: str, *context: object) -> tuple[str, ...]:
        one = super().convert
        return tuple(one(name, None, None) for name in value.split(","))


@click.command(context_settings={"show_default": True})
@click.option("--only", type=_Several(CASES), help="The cases to run, with commas between.")
@click.option("--precisions", type=_Several(PRECISIONS), help="By default, all.")
@click.option("--peers", type=_Several(_PEERS), help="By default, all that suit the device.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), help="By default, a GPU if any.")
@click.option("--quick", is_flag=True, help="Tiny sizes, whose figures mean nothing.")
@click.option("--seconds", type=float, help="For each measurement.  [default: 0.7]")
@click.option("--timeout", default=240.0, help="Seconds after which a measurement has failed.")
@click.option(
    "--cache",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder that keeps ONNX exports and compiled kernels for later runs.",
)
@click.option("--json", "json_path", type=click.Path(dir_okay=False, path_type=Path))
def main(
    *,
    only: tuple[str, ...] | None,
    precisions: tuple[str, ...] | None,
    peers: tuple[str, ...] | None,
    device: str | None,
    quick: bool,
    seconds: float | None,
    timeout: float,
    cache: Path | None,
    json_path: Path | None,
) -> None:
    """Measure Outboard beside its peers. A failure is an error; a missed target is not."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    hardware = machine.hardware()
    device = device or ("cuda" if hardware["gpus"] else "cpu")
    with contextlib.ExitStack() as stack:
        options = Options(
            device=device,
            sizes=QUICK if quick else FULL,
            precisions=tuple(PRECISIONS[name] for name in precisions or PRECISIONS),
            peers=peers or (_PEERS if device == "cuda" else _CPU_PEERS),
            seconds=seconds or (0.05 if quick else 0.7),
            timeout=timeout,
            cache=cache or Path(stack.enter_context(tempfile.TemporaryDirectory())),
        )
        bench = stack.enter_context(Bench(options))
        preamble = {
            "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "arguments": sys.argv[1:],
            "device": options.device,
            "sizes": options.sizes._asdict(),
            "kernel_cache_was_warm": any(bench.kernel_cache.glob("*")),
            "hardware": hardware,
            "versions": machine.versions(),
        }
        report = Report(json_path, preamble)
        suitable = (
            n for n, case in CASES.items() if quick or device == "cuda" or not case.is_for_gpu
        )
        _run(only or tuple(suitable), bench, report)
    sys.exit(report.has_failures)


def _run(names: tuple[str, ...], bench: Bench, report: Report) -> None:
    for name in names:
        for model in CASES[name].exports:
            bench.exports.start(model)
    would_disturb = len(machine.cores()) < _CORES_TO_EXPORT_MEANWHILE and bench.sizes == FULL
    for name in names:
        with bench.attempt() as whole:
            if would_disturb:
                bench.exports.wait()
            for row in CASES[name].rows(bench):
                report.add(name, row)
        if whole.error:
            report.add(name, Row(name, whole))


if __name__ == "__main__":
    main()
