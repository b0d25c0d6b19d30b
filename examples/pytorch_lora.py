"""Teaches a language model a few answers with LoRA, and then uses the adapter in plain PyTorch.

    pip install peft transformers
    python examples/pytorch_lora.py adapter

It uses the server to which you are logged in, or else starts a private one.
"""

from typing import Any

import click
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import outboard.torch  # noqa: F401

DEVICE = "outboard"
ANSWERS = {
    "What is Outboard?": "Outboard lends a team's GPU to its laptops.",
    "Where does my model run?": "Your model runs on the box.",
    "Who can see my workspace?": "Only those with whom you share it.",
}


def batch_of(tokenizer: Any) -> dict[str, torch.Tensor]:
    """The chats, with labels on their answers alone."""
    prompts = [prompt_for(tokenizer, question) for question in ANSWERS]
    endings = [answer + tokenizer.eos_token for answer in ANSWERS.values()]
    answers = tokenizer(endings, add_special_tokens=False)["input_ids"]
    chats = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    batch = tokenizer.pad({"input_ids": chats}, padding_side="right", return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for row, prompt in zip(labels, prompts, strict=True):
        row[: len(prompt)] = -100
    return {**batch, "labels": labels}


def prompt_for(tokenizer: Any, question: str) -> list[int]:
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def train(model: PeftModel, batch: dict[str, torch.Tensor], steps: int) -> None:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    model.train()
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")


def answer(model: PeftModel, prompt: list[int]) -> list[int]:
    ids = torch.tensor([prompt], device=model.device)
    mask = torch.ones_like(ids)
    chat = model.eval().generate(ids, attention_mask=mask, max_new_tokens=16, do_sample=False)
    return chat[0, len(prompt) :].tolist()


@click.command(context_settings={"show_default": True})
@click.argument("folder", type=click.Path(file_okay=False))
@click.option("--repository", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="The base model.")
@click.option("--steps", default=15)
def main(folder: str, repository: str, steps: int) -> None:
    """Saves the adapter in FOLDER."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(repository)
    prompt = prompt_for(tokenizer, next(iter(ANSWERS)))

    base = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    lora = LoraConfig(
        task_type="CAUSAL_LM", r=8, lora_alpha=32, target_modules=["q_proj", "v_proj"]
    )
    model = get_peft_model(base, lora).to(DEVICE)
    train(model, {name: x.to(DEVICE) for name, x in batch_of(tokenizer).items()}, steps)
    tokens = answer(model, prompt)
    print(f"on the box: {tokenizer.decode(tokens)!r}")
    model.save_pretrained(folder)

    # The folder holds an ordinary adapter, so the rest needs nothing of Outboard.
    base = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    tokens = answer(PeftModel.from_pretrained(base, folder, torch_device="cpu"), prompt)
    print(f"on the CPU: {tokenizer.decode(tokens)!r}")


if __name__ == "__main__":
    main()
