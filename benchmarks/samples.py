"""Real inputs that come with installed packages, in two sets that share no photograph and no passage.

Images are crops of scikit-image's and scikit-learn's sample photographs, whose credits are in those packages.
Text is the prose of Python's language reference.
"""

import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

_PHOTOGRAPHS = {
    "calibration": [
        "astronaut.png",
        "rocket.jpg",
        "china.jpg",
        "motorcycle_left.png",
        "coins.png",
        "ihc.png",
        "grass.png",
    ],
    "test": ["chelsea.png", "coffee.png", "flower.jpg", "camera.png"],
}


def images(part, count, mean=(0.485, 0.456, 0.406), deviation=(0.229, 0.224, 0.225)):
    """Yields arrays of shape [1, 3, 224, 224]."""
    import skimage
    import sklearn
    from PIL import Image

    folders = Path(skimage.__file__).parent / "data", Path(sklearn.__file__).parent / "datasets/images"
    paths = [folder / name for name in _PHOTOGRAPHS[part] for folder in folders if (folder / name).exists()]
    photographs, rng = [Image.open(path).convert("RGB") for path in paths], np.random.default_rng(0)
    for number in range(count):
        photograph = photographs[number % len(photographs)]
        side = min(photograph.size) * rng.uniform(0.5, 1)
        left, top = (rng.uniform(0, size - side) for size in photograph.size)
        pixels = np.asarray(photograph.resize((224, 224), box=(left, top, left + side, top + side))) / 255
        pixels = pixels[:, :: rng.choice([1, -1])]
        yield np.ascontiguousarray(((pixels - mean) / deviation).transpose(2, 0, 1)[None], np.float32)


def texts(part, count, tokenizer, length=128):
    """Yields a passage's tokens and their mask, of shape [1, length]."""
    from transformers import AutoTokenizer

    paragraphs = (" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n"))
    prose = [text for text in dict.fromkeys(paragraphs) if re.fullmatch(r"[A-Z][^=|>]{200,}\.", text)]
    ours, encode = prose[part == "test" :: 2], AutoTokenizer.from_pretrained(tokenizer)
    for number in np.random.default_rng(0).permutation(len(ours))[:count]:
        found = encode([ours[number]], padding="max_length", truncation=True, max_length=length)
        yield {name: np.array(found[name], np.int64) for name in ("input_ids", "attention_mask")}


def real_inputs(name, part, count):
    """Yields feeds for a reference model, or for T5's encoder."""
    if name == "t5_encoder":
        return texts(part, count, "google-t5/t5-small")
    if name in ("minilm", "bert"):
        found = texts(part, count, "google-bert/bert-base-uncased")
        return (feeds | {"token_type_ids": np.zeros_like(feeds["input_ids"])} for feeds in found)
    return ({"image": image} for image in images(part, count, *[0.5, 0.5] * (name == "vit")))
