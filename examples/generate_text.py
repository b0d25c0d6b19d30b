"""Streams a language model's answer, with the cache and the sampling on the server.

    pip install transformers
    python examples/export_decoder.py HuggingFaceTB/SmolLM2-135M-Instruct smollm2.onnx
    python examples/generate_text.py smollm2.onnx "What is the capital of France?"

It uses the server at OUTBOARD_ADDRESS, or starts one. The model is uploaded only once.
"""

import os
from typing import Any

import click
from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer

import outboard as ob


@click.command(context_settings={"show_default": True})
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
@click.argument("question")
@click.option("--repository", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Its tokenizer.")
@click.option("--max-tokens", default=256)
@click.option("--temperature", default=0.5, help="0 always takes the likeliest token.")
@click.option("--top-k", type=int)
@click.option("--top-p", default=0.9)
@click.option("--seed", type=int)
def main(file: str, question: str, repository: str, **settings: Any) -> None:
    tokenizer = AutoTokenizer.from_pretrained(repository)
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    # A character may take several tokens, and this holds it back until it is whole.
    text = DecodeStream(skip_special_tokens=True)

    with ob.connect() if os.environ.get("OUTBOARD_ADDRESS") else ob.embedded() as client:
        model = client.workspace("generation").load_onnx(file)
        decoder = ob.Decoder(model)
        for token in decoder.generate(prompt, stop=tokenizer.eos_token_id, **settings):
            print(text.step(tokenizer.backend_tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
