"""Draws the README's picture: `outboard top` for three users of a CPU server on loopback.

python scripts/top_picture.py [FILE]
"""

import contextlib
import os
import pty
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from rich.console import CONSOLE_SVG_FORMAT, Console
from rich.text import Text

import outboard as ob

PICTURE = Path(__file__).parents[1] / "docs/images/top.svg"
OUTBOARD = [sys.executable, "-m", "outboard"]
COLUMNS, LINES = 76, 24
CURSOR_HOME = b"\x1b[H"  # `outboard top` starts each frame with this.

# Rich's own template would load a font from the web.
TEMPLATE = (
    re.sub(r"@font-face \{\{.*?\}\}\s*", "", CONSOLE_SVG_FORMAT, flags=re.S)
    .replace("Fira Code", "Menlo, Consolas, DejaVu Sans Mono")
    .replace("arial", "Arial, DejaVu Sans, sans-serif")
)


@contextlib.contextmanager
def serving(data: str) -> Iterator[str]:
    """Runs a server, and gives its address."""
    command = [*OUTBOARD, "serve", "--device", "cpu", "--listen", "127.0.0.1:0", "--data", data]
    command += ["--quota", "2GB", "--disk-quota", "20GB"]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # This leaves a core for the clients.
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


def add_user(data: str, *arguments: str) -> str:
    """Gives the user's token."""
    command = [*OUTBOARD, "user", "add", "--data", data, *arguments]
    return subprocess.check_output(command, text=True).strip()


def start_training(ws: ob.Workspace, width: int, steps: int) -> None:
    """Starts a job that fits a small network to random data."""
    rng = np.random.default_rng(0)
    ws.feed("x", rng.random((20_000, 784), np.float32))
    ws.feed("labels", rng.integers(10, size=20_000))
    net = ob.nn.Sequential(
        ob.nn.Linear(ws, "hidden", 784, width), ob.relu, ob.nn.Linear(ws, "output", width, 10)
    )
    optimizer = ob.optim.AdamW(ws, net.parameters)

    @ws.function
    def train() -> ob.Tensor:
        rows = ob.random.integers(20_000, shape=64)
        loss = ob.cross_entropy(net(ws["x"][rows]), ws["labels"][rows])
        optimizer.minimize(loss)
        return loss

    train.start(steps=steps, every=100)


def watch(address: str, token: str) -> Text:
    """One frame of `outboard top`, as it appears on a terminal."""
    environment = os.environ | {"OUTBOARD_ADDRESS": address, "OUTBOARD_TOKEN": token}
    environment |= {"TERM": "xterm-256color", "COLUMNS": str(COLUMNS), "LINES": str(LINES)}
    screen, terminal = pty.openpty()
    with subprocess.Popen([*OUTBOARD, "top"], stdout=terminal, env=environment) as top:
        os.close(terminal)
        try:
            shown = b""
            # The first frames have no percentages under BUSY, so wait for a whole one that does.
            while CURSOR_HOME not in shown.partition(b"%")[2]:
                shown += os.read(screen, 4096)
        finally:
            top.terminate()
    os.close(screen)
    written = next(frame for frame in shown.split(CURSOR_HOME) if b"%" in frame)
    frame = Text.from_ansi(written.decode().replace("\r", ""))
    frame.rstrip()
    return frame


def main(picture: Path) -> None:
    with tempfile.TemporaryDirectory() as data, serving(data) as address:
        admin = add_user(data, "ada", "--admin")
        tokens = {name: add_user(data, name) for name in ("bob", "cleo")}
        with ob.connect(address, admin) as ada:
            start_training(ada.workspace("classifier"), width=512, steps=50_000)
        with ob.connect(address, tokens["bob"]) as bob:
            start_training(bob.workspace("baseline"), width=128, steps=20_000)
        with ob.connect(address, tokens["cleo"]) as cleo:
            cleo.workspace("notebook").feed("embeddings", np.ones((30_000, 384), np.float32))
        frame = watch(address, admin)
    console = Console(record=True, width=COLUMNS)
    console.print(frame)
    console.save_svg(str(picture), title="outboard top", code_format=TEMPLATE, unique_id="top")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else PICTURE)
