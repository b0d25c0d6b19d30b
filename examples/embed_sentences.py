"""Ranks sentences by their similarity to a query, with all-MiniLM-L6-v2 on the server.

    pip install huggingface-hub tokenizers
    python examples/embed_sentences.py ["QUERY" "SENTENCE" ...]

It uses the server at OUTBOARD_ADDRESS, or starts one. The model is uploaded only once.
"""

import os
import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import outboard as ob

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
EXAMPLE = [
    "How can my team share one GPU?",
    "The bread needs another ten minutes in the oven.",
    "Several people use the same graphics card from their laptops.",
    "Our train was late again this morning.",
]


def tokenize(sentences: list[str]) -> dict[str, np.ndarray]:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_truncation(MAX_TOKENS)
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings]),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings]),
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings]),
    }


def main(sentences: list[str]) -> None:
    with ob.connect() if os.environ.get("OUTBOARD_ADDRESS") else ob.embedded() as client:
        ws = client.workspace("embeddings")
        model = ws.load_onnx(hf_hub_download(REPOSITORY, "onnx/model.onnx"), "minilm")

        @ws.function
        def embed(tokens: dict[str, ob.Tensor]) -> ob.Tensor:
            """Pools on the server, so that only one vector for each sentence comes back."""
            states = model(**tokens)["last_hidden_state"]
            total = (states * tokens["attention_mask"][:, :, None]).sum(axis=1)
            return total / ob.sqrt((total * total).sum(axis=1, keepdims=True))

        query, *others = embed(tokenize(sentences))

    print(sentences[0])
    similarities = [float(query @ other) for other in others]
    for similarity, sentence in sorted(zip(similarities, sentences[1:], strict=True), reverse=True):
        print(f"{similarity:6.2f}  {sentence}")


if __name__ == "__main__":
    main(sys.argv[1:] or EXAMPLE)
