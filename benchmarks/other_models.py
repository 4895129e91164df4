"""Fetches or exports models from families that nothing was tuned for, each with inputs of two sizes.

python benchmarks/other_models.py [--folder DIR] [NAME ...]
tensorkiln run DIR/NAME.onnx --load-inputs DIR/NAME.npz DIR/NAME.2.npz
"""

import argparse
import shutil
from pathlib import Path

import models
import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

RNG = np.random.default_rng(0)


class Traced(torch.nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, *inputs):
        return self.call(self.inner, *inputs)


def export(path, inner, call, samples, axes, outputs):
    example = tuple(map(torch.from_numpy, samples[0].values()))
    names = {"input_names": list(samples[0]), "output_names": outputs}
    torch.onnx.export(
        Traced(inner, call).eval(), example, path, dynamo=False, opset_version=17, dynamic_axes=axes, **names
    )
    return samples


def images(*sizes):
    def smooth(height, width):
        coarse = RNG.random((1, 3, height // 16 + 1, width // 16 + 1)).repeat(16, 2).repeat(16, 3)
        return (0.8 * coarse[..., :height, :width] + 0.2 * RNG.random((1, 3, height, width))).astype(
            np.float32
        )

    return [{"image": smooth(*size)} for size in sizes]


ANY_IMAGE = {"image": {2: "height", 3: "width"}}


def detr(path):
    inner = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    samples = images((480, 640), (333, 401))
    return export(path, inner, lambda m, x: m(pixel_values=x)[:2], samples, ANY_IMAGE, ["logits", "boxes"])


def gpt2_inputs(length, past):
    feeds = {
        "input_ids": RNG.integers(0, 50257, (1, length)),
        "attention_mask": np.ones((1, past + length), np.int64),
    }
    feeds["position_ids"] = np.arange(past, past + length)[None]
    return feeds | {f"past.{i}": RNG.standard_normal((1, 12, past, 64), np.float32) for i in range(12)}


def distilgpt2(path):
    def call(inner, ids, mask, positions, *past):
        cache = transformers.DynamicCache()
        for layer in range(6):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = inner(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result.logits, *(
            x for layer in result.past_key_values.layers for x in (layer.keys, layer.values)
        )

    inner = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    axes = {"input_ids": {1: "length"}, "position_ids": {1: "length"}, "attention_mask": {1: "total"}}
    axes |= {f"past.{i}": {2: "past"} for i in range(12)}
    export(path, inner, call, [gpt2_inputs(5, 3)], axes, ["logits", *(f"present.{i}" for i in range(12))])
    return [gpt2_inputs(1, 40), gpt2_inputs(32, 0)]


def t5_encoder(path):
    inner = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small")
    shapes = ((1, 128), (2, 37))
    samples = [
        {"input_ids": RNG.integers(0, 32000, s), "attention_mask": np.ones(s, np.int64)} for s in shapes
    ]
    axes = {name: {0: "batch", 1: "length"} for name in samples[0]}
    return export(
        path, inner, lambda m, ids, mask: m(input_ids=ids, attention_mask=mask)[0], samples, axes, ["hidden"]
    )


def piper(path):
    shutil.copyfile(
        hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"), path
    )
    no_noise = np.array([0, 1, 0], np.float32)
    return [
        {"input": RNG.integers(3, 100, (1, n)), "input_lengths": np.array([n]), "scales": no_noise}
        for n in (60, 23)
    ]


def wav2vec2(path):
    inner = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    samples = [{"audio": RNG.standard_normal((1, count), np.float32)} for count in (32000, 11111)]
    return export(path, inner, lambda m, x: m(x).logits, samples, {"audio": {1: "samples"}}, ["logits"])


def deeplab(path):
    import torchvision

    torch.manual_seed(0)
    inner = torchvision.models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None)
    models.enliven(inner, "resnet50")
    return export(
        path, inner, lambda m, x: m(x)["out"], images((384, 384), (200, 301)), ANY_IMAGE, ["classes"]
    )


def faster_rcnn(path):
    import torchvision

    torch.manual_seed(0)
    inner = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, num_classes=5
    )
    models.enliven(inner.backbone, "resnet50")

    def call(detector, image):
        return tuple(detector([image[0]])[0].values())

    return export(path, inner, call, images((320, 400), (300, 300)), ANY_IMAGE, ["boxes", "labels", "scores"])


MAKERS = {
    maker.__name__: maker for maker in (detr, distilgpt2, t5_encoder, piper, wav2vec2, deeplab, faster_rcnn)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(MAKERS), metavar="NAME", help=", ".join(MAKERS))
    parser.add_argument("--folder", type=Path, default=models.FOLDER)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        for suffix, feeds in zip((".npz", ".2.npz"), MAKERS[name](args.folder / f"{name}.onnx")):
            np.savez(args.folder / f"{name}{suffix}", **feeds)
        print("wrote", args.folder / f"{name}.onnx")


if __name__ == "__main__":
    main()
