"""The examples in the manual, and small models and files under the names that it uses."""

import re
import shutil
import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet
from safetensors.numpy import save_file
from support import model, random_feeds

import tensorkiln as tk

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    place: str
    language: str
    text: str

    @property
    def commands(self):
        """Each with the output that is shown for it."""
        text = self.text.replace("\\\n", "")
        if self.language == "sh":
            return [(line, "") for line in text.splitlines() if line]
        return [tuple(part.split("\n", 1)) for part in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]]


def blocks():
    for page in PAGES:
        text = page.read_text()
        for match in FENCED.finditer(text):
            line = text.count("\n", 0, match.start()) + 1
            yield Block(f"{page.name}:{line}", match[1], textwrap.dedent(match[2]))
        if in_tables := re.findall(r"\| `(tensorkiln [^`]*\bm\.(?:onnx|plan)[^`]*)` \|", text):
            yield Block(f"{page.name}:table", "sh", "\n".join(in_tables))


def classifier(activation="Relu"):
    text = f"""(float[N,3,8,8] x) => (float[N,10] y) {{
        ["/stem/Conv"] stem = Conv<pads=[1,1,1,1]>(x, "conv1.weight")
        "/encoder/layer.0/out" = {activation}(stem)
        flat = Flatten("/encoder/layer.0/out")
        ["/head/MatMul"] y = MatMul(flat, head)
    }}"""
    return model(text, **{"conv1.weight": (16, 3, 3, 3)}, head=(1024, 10))


def encoder(activation="Relu", ids="input_ids", others=("attention_mask", "token_type_ids")):
    """Six layers, whose roundings in INT8 add up."""
    layers = " ".join(f"m{n} = MatMul(h{n}, w{n}) h{n + 1} = Sin(m{n})" for n in range(6))
    inputs = ", ".join(f"int64[N,S] {name}" for name in (ids, *others))
    text = f"({inputs}) => (float[N,S,64] y) {{ h0 = Gather(table, {ids}) {layers} y = {activation}(h6) }}"
    rng = np.random.default_rng(0)
    weights = {f"w{n}": rng.standard_normal((64, 64), np.float32) / 4 for n in range(6)}
    return model(text, table=rng.standard_normal((50, 64), np.float32), **weights)


def overflowing(proto):
    """With a square in float16 that does not fit, and a division that hides it."""
    tail = model(
        """(float[1] wide) => (float[1] y) {
            large = Mul(wide, thousand) half = Cast<to=10>(large) square = Mul(half, half)
            share = Div(half, square) y = Cast<to=1>(share)
        }""",
        thousand=1000.0,
    )
    proto.graph.node[-1].output[0] = "wide"
    proto.graph.node.extend(tail.graph.node)
    proto.graph.initializer.extend(tail.graph.initializer)
    return proto


#: What `model.onnx` is in an example that gives shapes for `ids`, and in one that needs it to fail.
TEXT_MODEL, FAILING_MODEL = "ids.onnx", "head_fp16.onnx"


def write_files(folder):
    shutil.copytree(ROOT / "examples" / "digits", folder / "examples" / "digits")
    models = {
        **dict.fromkeys(["model.onnx", "m.onnx"], classifier()),
        **dict.fromkeys(["minilm.onnx", "old.onnx"], encoder()),
        "new.onnx": encoder("Softplus"),
        "t5_fp16.onnx": overflowing(encoder("Exp")),
        FAILING_MODEL: overflowing(classifier()),
        TEXT_MODEL: encoder(ids="ids", others=()),
    }
    for name, proto in models.items():
        onnx.save(proto, folder / name)

    images = [random_feeds(classifier(), seed, N=4) for seed in range(8)]
    texts = [random_feeds(encoder(), seed, N=1, S=16) for seed in range(8)]
    for names, samples in (("samples data images", images), ("texts", texts)):
        for name in names.split():
            (folder / name).mkdir()
            for number, feeds in enumerate(samples):
                np.savez(folder / name / f"{number}.npz", **feeds)
    for names, feeds in (("x inputs features", images[0]), ("text sentence", texts[0])):
        for name in names.split():
            np.savez(folder / name, **feeds)
    for name, length in (("a", 5), ("b", 9)):
        np.savez(folder / name, ids=np.ones((1, length), np.int64))
    pyarrow.parquet.write_table(pa.table({"x": images[0]["x"].tolist()}), folder / "texts.parquet")

    weight = np.random.default_rng(1).standard_normal((16, 3, 3, 3), np.float32)
    save_file({"conv1.weight": weight}, folder / "tuned.safetensors")
    tk.build(classifier(), "cpu").save(folder / "model.engine")
    return {"x": images[0]["x"], "inputs": images[0], "samples": images, "w": weight}
