"""Fetches or exports the five reference models.

    python benchmarks/models.py [--seeded] [--exporter dynamo] [--folder DIR] [NAME ...]

Each model is written as NAME.onnx beside NAME.npz, a batch of one sample input. With --seeded nothing is
downloaded: the same architectures get seeded weights that make every layer matter.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np

NAMES = ("resnet50", "mobilenetv2", "minilm", "bert", "vit")
#: Of other families, by their names in timm.
TIMM = {
    "efficientnet_b0": {},
    "convnext_tiny": {"ls_init_value": 0.3},
    "swin_tiny_patch4_window7_224": {},
    "densenet121": {},
    "regnety_016": {},
    "inception_v3": {},
    "mixer_b16_224": {},
}
#: By their names in transformers. Each reads a whole prompt, and has neither a cache nor a head.
DECODERS = {
    "gpt2": {},
    "llama": {
        "hidden_size": 1024,
        "intermediate_size": 2816,
        "num_hidden_layers": 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
    },
}
OTHERS, TEXT = (*TIMM, *DECODERS), ("minilm", "bert", *DECODERS)
FOLDER = Path(__file__).parent / "models"


def sample_inputs(name, batch=1, length=128, seed=0):
    """Smooth 224x224 images, or token ids whose last quarter is padding."""
    rng = np.random.default_rng(seed)
    if name not in TEXT:
        coarse = rng.standard_normal((batch, 3, 14, 14)).repeat(16, 2).repeat(16, 3)
        return {"image": (coarse + 0.3 * rng.standard_normal(coarse.shape)).astype(np.float32)}
    mask = np.ones((batch, length), np.int64)
    mask[:, length - length // 4 :] = 0
    ids = rng.integers(1000, 30000, (batch, length)) * mask
    feeds = {"input_ids": ids, "attention_mask": mask}
    return feeds if name in DECODERS else feeds | {"token_type_ids": np.zeros_like(ids)}


def calibration(name, precision, args):
    """The samples that a build in this precision needs, if any."""
    if precision in ("int8", "fp8"):
        return [sample_inputs(name, args.batch, args.length, seed) for seed in (1, 2)]
    return None


def torch_model(name, seeded):
    """The model as a PyTorch module in evaluation mode, with positional inputs and one output."""
    import torch

    class FirstOutput(torch.nn.Module):
        def __init__(self, inner, keywords):
            super().__init__()
            self.inner, self.keywords = inner, keywords

        def forward(self, *inputs):
            return self.inner(**dict(zip(self.keywords, inputs)))[0]

    torch.manual_seed(0)
    if name == "resnet50":
        import timm

        model = timm.create_model("resnet50.a1_in1k", pretrained=not seeded)
    elif name in TIMM:
        import timm

        model, seeded = timm.create_model(name, **TIMM[name]), True
    elif name in DECODERS:
        from transformers import AutoConfig, AutoModel

        inner = AutoModel.from_config(AutoConfig.for_model(name, use_cache=False, **DECODERS[name]))
        model, seeded = FirstOutput(inner, list(sample_inputs(name))), True
    elif name == "mobilenetv2":
        import torchvision

        model, seeded = torchvision.models.mobilenet_v2(), True
    elif name == "vit":
        from transformers import ViTConfig
        from transformers import ViTForImageClassification as ViT

        inner = (
            ViT(ViTConfig(num_labels=1000)) if seeded else ViT.from_pretrained("google/vit-base-patch16-224")
        )
        model = FirstOutput(inner, ["pixel_values"])
    else:
        from transformers import BertConfig, BertModel

        small = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
        if seeded:
            inner = BertModel(BertConfig(**(small if name == "minilm" else {})), add_pooling_layer=False)
        else:
            repo = (
                "sentence-transformers/all-MiniLM-L6-v2"
                if name == "minilm"
                else "google-bert/bert-base-uncased"
            )
            inner = BertModel.from_pretrained(repo, add_pooling_layer=False)
        model = FirstOutput(inner, list(sample_inputs(name)))
    if seeded:
        enliven(model, name)
        check_every_layer_matters(model.eval(), name)
    return model.eval()


def enliven(model, name):
    """Replaces the default initialisation, under which a broken layer can leave the output unchanged."""
    import torch

    batch_norms = []
    with torch.no_grad():
        for path, module in model.named_modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                # A network of unit-gain random layers is chaotic, which a trained one is not: damp the
                # residual branches, and keep most activations on the linear side of their ReLU.
                gain = 0.3 if path.endswith("bn3") else 1.0
                module.weight.uniform_(0.7 * gain, 1.3 * gain)
                module.bias.normal_(0.7 * gain, 0.2 * gain)
                module.reset_running_stats()
                module.momentum = None
                batch_norms.append(module)
            elif isinstance(module, torch.nn.LayerNorm):
                module.weight.uniform_(0.7, 1.3)
                module.bias.normal_(0, 0.1)
            elif isinstance(module, torch.nn.Linear):
                module.weight.normal_(0, 0.8 * module.in_features**-0.5)
                if module.bias is not None:
                    module.bias.normal_(0, 0.1)
        for table in (weight for path, weight in model.named_parameters() if path.endswith("bias_table")):
            table.normal_(0, 1)
        if batch_norms:
            model.train()(torch.from_numpy(sample_inputs(name, batch=8, seed=1)["image"]))


def check_every_layer_matters(model, name):
    """To first order, an error of 10% in any one layer's weights must be far above the verdict's FP32 limit."""
    import torch

    output = model(*map(torch.from_numpy, sample_inputs(name).values()))
    layers = {path: weight for path, weight in model.named_parameters() if weight.ndim > 1}
    gradients = torch.autograd.grad(
        (output * torch.randn_like(output)).sum() / output.norm(), list(layers.values())
    )
    for (path, weight), gradient in zip(layers.items(), gradients):
        assert 0.1 * (weight * gradient).norm() > 1e-4, f"{path} hardly changes the output of {name}"


def export(name, folder, seeded, exporter):
    path = folder / f"{name}.onnx"
    inputs = sample_inputs(name)
    np.savez(path.with_suffix(".npz"), **inputs)
    if name == "minilm" and not seeded and exporter == "torchscript":
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
        return
    import torch

    axes = {0: "batch", 1: "sequence"} if name in TEXT else {0: "batch"}
    if exporter == "dynamo":
        options = {"dynamo": True, "external_data": False, "verbose": False}
        shapes = tuple(axes for _ in inputs)
        options["dynamic_shapes"] = shapes if name not in (*TEXT, "vit") else (shapes,)
    else:
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": dict.fromkeys(inputs, axes)}
    example = tuple(map(torch.from_numpy, sample_inputs(name, batch=2).values()))
    model = torch_model(name, seeded)
    torch.onnx.export(model, example, path, input_names=list(inputs), output_names=["output"], **options)


def parser(description):
    """With the arguments that choose the models."""
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    made.add_argument("names", nargs="*", default=NAMES, metavar="NAME", help=", ".join([*NAMES, *OTHERS]))
    made.add_argument("--seeded", action="store_true", help="seeded weights, which need no download")
    made.add_argument("--folder", type=Path, help="where the models are kept")
    return made


def path(name, args):
    """It is exported if it is not there."""
    folder = args.folder or FOLDER / ("seeded" if args.seeded else "")
    if not (folder / f"{name}.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        export(name, folder, args.seeded, "torchscript")
    return folder / f"{name}.onnx"


def main():
    own = parser(__doc__)
    own.add_argument("--exporter", choices=["torchscript", "dynamo"], default="torchscript")
    args = own.parse_args()
    args.folder = args.folder or FOLDER
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        export(name, args.folder, args.seeded, args.exporter)
        print("wrote", args.folder / f"{name}.onnx")


if __name__ == "__main__":
    main()
