"""Embeds sentences with MiniLM, and ranks them by how near they are to a question.

    python examples/embed_texts.py "How do I make my model faster?" [sentences.txt]

It needs `tokenizers` 1.0 or later, and fetches the model (90 MB) from the Hugging Face Hub.
"""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, Truncation

import tensorkiln as tk

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 256
SENTENCES = [
    "The bread needs another ten minutes in the oven.",
    "Lower precision speeds up a neural network.",
    "The night train to Vienna leaves at nine.",
    "Our cat sleeps on the windowsill all day.",
]


def embed(predictor, tokenizer, texts):
    """A unit vector for each text. Texts of one length are batched together, so none is padded."""
    records = [
        {"input_ids": each.ids, "attention_mask": each.attention_mask, "token_type_ids": each.type_ids}
        for each in map(tokenizer.encode, texts)
    ]
    vectors = []
    for result in predictor.predict(records):
        if isinstance(result, tk.Error):
            raise result
        vectors.append(result["last_hidden_state"].mean(axis=0))
    return np.array(vectors) / np.linalg.norm(vectors, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("question")
    parser.add_argument("sentences", nargs="?", type=Path, help="a text file with one a line")
    args = parser.parse_args()
    lines = args.sentences.read_text("utf-8-sig").splitlines() if args.sentences else SENTENCES
    sentences = [line for line in lines if line.strip()]

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.padding, tokenizer.truncation = None, Truncation(max_length=MOST_TOKENS)
    # The smallest, usual and largest [batch, tokens]. The other inputs share those dimensions.
    shapes = {"input_ids": ((1, 1), (16, 16), (16, MOST_TOKENS))}
    predictor = tk.Predictor(tk.build(f"hf:{REPOSITORY}/onnx/model.onnx", shapes=shapes))

    vectors = embed(predictor, tokenizer.compile(), [args.question, *sentences])
    for nearness, sentence in sorted(zip(vectors[1:] @ vectors[0], sentences), reverse=True)[:10]:
        print(f"{nearness:5.2f}  {sentence}")


if __name__ == "__main__":
    main()
