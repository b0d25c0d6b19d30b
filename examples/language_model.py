"""Train a small transformer to continue a text file, byte by byte, and let it write.

    python examples/language_model.py FILE [--steps N]

It uses the server at OUTBOARD_ADDRESS, where a second run goes on from the first; or else starts
a private one.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
from rich.progress import track

import outboard as ob
from outboard import nn, optim

CONTEXT, WIDTH, HEADS, BLOCKS, BATCH = 32, 64, 4, 2, 16


class Block(nn.Module):
    def __init__(self, ws: ob.Workspace, name: str) -> None:
        self.norm1 = nn.LayerNorm(ws, f"{name}.norm1", WIDTH)
        self.attention = nn.Attention(ws, f"{name}.attention", WIDTH, HEADS)
        self.norm2 = nn.LayerNorm(ws, f"{name}.norm2", WIDTH)
        self.up = nn.Linear(ws, f"{name}.up", WIDTH, 4 * WIDTH)
        self.down = nn.Linear(ws, f"{name}.down", 4 * WIDTH, WIDTH)

    def __call__(self, x: ob.Tensor) -> ob.Tensor:
        x = x + self.attention(self.norm1(x), causal=True)
        return x + self.down(ob.gelu(self.up(self.norm2(x))))


class LanguageModel(nn.Module):
    def __init__(self, ws: ob.Workspace) -> None:
        self.tokens = nn.Embedding(ws, "tokens", 256, WIDTH, std=0.1)
        self.positions = nn.Embedding(ws, "positions", CONTEXT, WIDTH, std=0.1)
        self.blocks = [Block(ws, f"block{number}") for number in range(BLOCKS)]
        self.norm = nn.LayerNorm(ws, "norm", WIDTH)

    def __call__(self, tokens: ob.Tensor) -> ob.Tensor:
        """Scores for the byte that follows each of (batch, CONTEXT)."""
        x = self.tokens(tokens) + self.positions.weight
        for block in self.blocks:
            x = block(x)
        return self.norm(x) @ self.tokens.weight.T


def training_step(ws: ob.Workspace, model: LanguageModel) -> ob.Function:
    schedule = optim.with_warmup(5)
    optimizer = optim.AdamW(ws, model.parameters, lr=3e-3, schedule=schedule, max_grad_norm=1.0)

    @ws.function
    def step(passages: ob.Tensor) -> ob.Tensor:
        loss = ob.cross_entropy(model(passages[:, :-1]), passages[:, 1:])
        ob.check(ob.isfinite(loss), "the loss is not finite")
        optimizer.minimize(loss)
        return loss

    return step


def write(ws: ob.Workspace, model: LanguageModel, prompt: np.ndarray, length: int) -> bytes:
    """Samples on the server, in one call."""

    def append(count: ob.Tensor, text: ob.Tensor) -> tuple[ob.Tensor, ob.Tensor]:
        scores = model(text[None, -CONTEXT:])[0, -1]
        gumbel = -ob.log(-ob.log(ob.random.uniform(256)))
        chosen = ob.argmax(scores / 0.7 + gumbel).astype(np.uint8)
        return count + 1, ob.concatenate([text[1:], chosen[None]])

    @ws.function
    def continued(text: ob.Tensor) -> ob.Tensor:
        return ob.while_loop(lambda count, _: count < length, append, (0, text))[1]

    return continued(np.pad(prompt, (length, 0))).tobytes()


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--steps", type=click.IntRange(1), default=300, show_default=True)
@click.option("--workspace", default="language-model", show_default=True)
def main(file: Path, steps: int, workspace: str) -> None:
    text = np.fromfile(file, np.uint8)
    if len(text) <= CONTEXT:
        raise click.UsageError(f"{file} must have more than {CONTEXT} bytes")
    passages = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)

    def batches(rng: np.random.Generator) -> Iterator[tuple[np.ndarray]]:
        return ((passages[rng.integers(len(passages), size=BATCH)],) for _ in range(steps))

    with ob.connect() if os.environ.get("OUTBOARD_ADDRESS") else ob.embedded() as client:
        ws = client.workspace(workspace)
        model = LanguageModel(ws)
        results = training_step(ws, model).map(batches(np.random.default_rng()))
        losses = list(track(results, "Training", total=steps))
        print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at last")
        print(ascii(write(ws, model, text[:CONTEXT], 120).decode(errors="replace")))


if __name__ == "__main__":
    main()
