"""Generates 20 tokens from one distilgpt2 engine, with past keys and values, and compares them with PyTorch's.

python benchmarks/other_models.py distilgpt2 && python benchmarks/generate_text.py [MODEL.onnx]
"""

import sys

import models
import numpy as np
import transformers

import tensorkiln as tk

NAME, COUNT = "distilbert/distilgpt2", 20


def generate(engine, prompt):
    tokens, past = list(prompt), [np.zeros((1, 12, 0, 64), np.float32)] * 12
    for _ in range(COUNT):
        seen = past[0].shape[2]
        feeds = {"input_ids": np.array([tokens[seen:]]), "position_ids": np.arange(seen, len(tokens))[None]}
        feeds["attention_mask"] = np.ones((1, len(tokens)), np.int64)
        logits, *past = engine.run(feeds | {f"past.{i}": x for i, x in enumerate(past)}).values()
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


if __name__ == "__main__":
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    prompt = tokenizer("The kiln was still warm when", return_tensors="pt")
    reference = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    expected = reference.generate(**prompt, max_new_tokens=COUNT, do_sample=False)[0].tolist()
    found = generate(
        tk.build(sys.argv[1] if sys.argv[1:] else models.FOLDER / "distilgpt2.onnx", "cpu"),
        prompt.input_ids[0].tolist(),
    )
    print(repr(tokenizer.decode(found)))
    sys.exit(None if found == expected else "the tokens differ from PyTorch's")
