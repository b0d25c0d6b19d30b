"""The benchmark runs, and reports failures. Its figures are not judged here."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest

import outboard as ob
from support.servers import ROOT, need_module


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def run(path, *options):
    command = [sys.executable, "-m", "benchmarks", "--quick", "--device", "cpu", "--json", path]
    done = subprocess.run([*command, *options], cwd=ROOT, capture_output=True, text=True)
    return done, json.loads(path.read_text())


@pytest.mark.timeout(900)  # It runs two dozen cases, and exports their models.
def test_every_case_runs_and_agrees_with_its_peers(tmp_path):
    for name in ("torch", "transformers", "onnxscript", "onnxruntime"):
        need_module(name)
    from benchmarks.cases import CASES

    done, report = run(tmp_path / "report.json")
    assert done.returncode == 0, done.stdout + done.stderr
    assert report["hardware"]["cores"] >= 1
    assert report["versions"]["numpy"] == np.__version__

    rows = report["rows"]
    assert {row["case"] for row in rows} == set(CASES)
    assert {row["peer"] for row in rows} >= {
        *("PyTorch eager", "PyTorch RPC", "ONNX Runtime CPU", "grpcio echo", "grpcio stream")
    }
    assert len(done.stdout.splitlines()) == 1 + len(rows)
    for row in rows:
        assert row["ours"]["value"] is not None
        assert row["verdict"] in (("met", "missed") if row["target"] else (None,))
        if row["theirs"]["value"]:
            assert row["ratio"] == row["ours"]["value"] / row["theirs"]["value"]
        is_checked = row["peer"] in ("PyTorch eager", "our SDK") and "dropout" not in row["name"]
        if is_checked and row["unit"] == "s":
            assert row["ours"]["notes"]["difference"] < 1e-4
            assert row["ours"]["first_call"] > 0


@pytest.fixture
def gpu_ws(ws, device):
    """The command itself knows no emulated GPU, and computes only in float32 on a CPU."""
    if device == "cpu":
        pytest.skip("bfloat16 is measured only on a GPU")
    for name in ("torch", "transformers", "onnxscript", "onnxruntime"):
        need_module(name)
    return ws


def test_decoding_and_training_in_bfloat16_agree_with_pytorch(gpu_ws, tmp_path):
    from benchmarks.agreement import Agreement
    from benchmarks.figures import Figure
    from benchmarks.models.exports import Exports
    from benchmarks.models.gpt2 import Gpt2
    from benchmarks.peers import pytorch
    from benchmarks.precisions import BFLOAT16
    from benchmarks.sizes import QUICK

    decoding, training = Figure(), Figure()
    with Exports(tmp_path, QUICK) as exports:
        llama = exports.model("smollm2-bfloat16")
        decoder, prompt = ob.Decoder(gpu_ws.load_onnx(llama.onnx_file())), llama.prompt(8)
    tokens = list(decoder.generate(prompt, 16, temperature=0))
    llama.check_tokens(prompt, tokens, decoding, BFLOAT16.tolerance)

    gpt2 = Gpt2(QUICK)
    agreement = Agreement(gpt2.training_batches(), BFLOAT16)
    agreement.set_reference(pytorch.training_step(gpt2, "cpu", BFLOAT16), Figure())
    agreement.check(gpt2.training_step(gpu_ws, BFLOAT16), training)
    assert (decoding.error, training.error) == (None, None)

    llama.check_tokens(prompt, [token ^ 1 for token in tokens], decoding, BFLOAT16.tolerance)
    assert "results differ" in decoding.error


def test_a_case_that_times_out_fails_the_run_but_not_the_next_case(tmp_path):
    done, report = run(tmp_path / "report.json", "--only", "call,transfer", "--timeout", "0.05")
    assert done.returncode == 1
    assert [(row["case"], row["verdict"]) for row in report["rows"]] == [
        ("call", "failed"),
        ("transfer", "failed"),
    ]
    assert "TimeLimitError: gave up after 0.05 s" in report["rows"][0]["ours"]["error"]
    assert "Traceback" in done.stderr


def test_an_inner_time_limit_leaves_the_outer_one_in_force():
    from benchmarks.figures import attempt

    with attempt(0.2) as outer:
        with attempt(0.01) as inner:
            time.sleep(60)
        time.sleep(60)
    assert "after 0.01 s" in inner.error
    assert "after 0.2 s" in outer.error


@pytest.mark.parametrize(
    ("loss", "verdict"), [(2.0001, "met"), (2.01, "failed"), (np.nan, "failed")]
)
def test_a_fast_result_counts_only_if_it_agrees(loss, verdict):
    from benchmarks.agreement import Agreement
    from benchmarks.figures import Figure, Row, Target
    from benchmarks.precisions import FLOAT32

    agreement, ours, theirs = Agreement([()], FLOAT32), Figure(1.0), Figure(2.0)
    agreement.set_reference(lambda: np.float32(2), theirs)
    agreement.check(lambda: np.float32(loss), ours)
    assert Row("step", ours, "peer", theirs, Target("at most", 0.7)).verdict == verdict
