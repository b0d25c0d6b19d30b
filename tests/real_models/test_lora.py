"""LoRA on SmolLM2, through the PyTorch device."""

import subprocess
import sys

import pytest

from support import servers


@pytest.mark.timeout(1200)
def test_the_example_teaches_an_answer_that_the_cpu_gives_too(server, tmp_path):
    servers.need_module("peft")
    command = [sys.executable, servers.ROOT / "examples/pytorch_lora.py", tmp_path]
    printed = subprocess.check_output(command, env=server.environment, text=True)
    answer = repr("Outboard lends a team's GPU to its laptops.<|im_end|>")
    assert printed.splitlines()[-2:] == [f"on the box: {answer}", f"on the CPU: {answer}"]
