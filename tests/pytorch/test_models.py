"""Whole models, unchanged but for the device, against the CPU."""

import pytest
import torch

import outboard.torch
from support import torch_models


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("make", torch_models.TASKS)
def test_training_gives_the_losses_of_the_cpu_directly_and_recorded(make):
    task = make()
    expected = torch_models.losses(task, "cpu")
    assert torch_models.losses(task, "outboard") == pytest.approx(expected, abs=1e-3)
    recorded = torch_models.losses(task, "outboard", outboard.torch.function)
    assert recorded == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("make", "beams"), [(torch_models.gpt2, 1), (torch_models.llama, 1), (torch_models.llama, 3)]
)
def test_generation_gives_the_tokens_of_the_cpu(make, beams):
    model = make().model.eval()
    ids, mask = (x.flip(1) for x in torch_models.padded_text())

    def generate(device):
        options = {"attention_mask": mask.to(device), "max_new_tokens": 6, "num_beams": beams}
        return model.to(device).generate(ids.to(device), **options).tolist()

    assert generate("cpu") == generate("outboard")
