"""The `Trainer` and the pipelines of transformers, which choose a device themselves."""

import copy

import pytest
import torch

from support import torch_models

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-3), (True, 5e-2)])
def test_trainer_takes_the_device_unless_it_is_told_to_use_the_cpu(bf16, tolerance, tmp_path):
    torch.manual_seed(0)
    model = torch_models.llama().model
    texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 97, (8, 12))]

    def train(**options):
        settings = {"max_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 1e-2}
        arguments = transformers.TrainingArguments(tmp_path, **settings, **options)
        trainer = transformers.Trainer(copy.deepcopy(model), arguments, train_dataset=texts)
        return trainer.train().training_loss, trainer.model.device.type

    expected, device = train(use_cpu=True)
    assert device == "cpu"
    assert train(bf16=bf16) == (pytest.approx(expected, abs=tolerance), "outboard")


def test_a_pipeline_leaves_a_model_on_the_device():
    model = torch_models.language_model("BertForSequenceClassification").model.eval()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "film"]
    tokenizer = transformers.BertTokenizer(vocab={word: k for k, word in enumerate(words)})

    def score(device):
        classify = transformers.pipeline(
            "text-classification", model.to(device), tokenizer=tokenizer
        )
        assert model.device.type == device
        return classify("good film")[0]["score"]

    assert score("outboard") == pytest.approx(score("cpu"), abs=1e-4)
