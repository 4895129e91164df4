"""Writes three models as exporters of years ago did, with seeded weights. Needs only NumPy and ONNX.

python benchmarks/old_exports.py [--folder DIR]
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Writer:
    def __init__(self):
        self.rng, self.nodes, self.weights = np.random.default_rng(0), [], []

    def constant(self, values, dtype=np.float32):
        self.weights.append(numpy_helper.from_array(np.asarray(values, dtype), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def ints(self, *values):
        return self.constant(values, np.int64)

    def __call__(self, op_type, *inputs, **attributes):
        name = f"{op_type.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def conv(self, x, inputs, outputs, size, stride=1, gain=1.0, bias=False, **attributes):
        weights = self.rng.normal(0, gain / np.sqrt(inputs * size * size), (outputs, inputs, size, size))
        extra = [self.constant(self.rng.normal(0, 0.1, outputs))] * bias
        return self(
            "Conv",
            x,
            self.constant(weights),
            *extra,
            strides=[stride] * 2,
            **({"pads": [size // 2] * 4} | attributes),
        )

    def batch_norm(self, x, channels, **attributes):
        ranges = ((0.8, 1.4), (-0.1, 0.4), (-0.2, 0.2), (0.7, 1.3))
        return self(
            "BatchNormalization",
            x,
            *(self.constant(self.rng.uniform(*r, channels)) for r in ranges),
            **attributes,
        )

    def model(self, shape, outputs, opset, ir_version):
        def declared(name, sizes):
            return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, sizes)

        # Before IR version 4, every initializer had to be an input too.
        inputs = [
            declared("image", shape),
            *(declared(w.name, w.dims) for w in self.weights if ir_version < 4),
        ]
        graph = helper.make_graph(
            self.nodes, "old", inputs, [declared(name, None) for name in outputs], self.weights
        )
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=ir_version
        )
        return onnx.shape_inference.infer_shapes(model)


def preact_resnet50():
    """IR version 3 and opset 7. A BatchNorm and a ReLU come before each convolution."""
    w = Writer()

    def activated(x, channels):
        return w("Relu", w.batch_norm(x, channels, spatial=1))

    x = activated(w.conv(w.batch_norm("image", 3, spatial=1), 3, 64, 7, 2), 64)
    x, channels = w("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(count):
            stride, before = 1 + (block == 0 and width > 64), activated(x, channels)
            y = activated(w.conv(before, channels, width, 1), width)
            y = w.conv(activated(w.conv(y, width, width, 3, stride), width), width, 4 * width, 1, gain=0.5)
            x, channels = (
                w("Add", y, x if block else w.conv(before, channels, 4 * width, 1, stride)),
                4 * width,
            )
    x = w("Flatten", w("GlobalAveragePool", activated(x, channels)))
    classes = w(
        "Gemm",
        x,
        w.constant(w.rng.normal(0, 0.02, (1000, channels))),
        w.constant(w.rng.normal(0, 0.1, 1000)),
        transB=1,
    )
    return w.model([1, 3, 224, 224], [classes], 7, 3)


def _stages(w, x, unit, widths, depths):
    """Cross-stage partial blocks. Returns the last three feature maps."""
    features = []
    for inputs, width, depth in zip(widths, widths[1:], depths):
        x, half = unit(x, inputs, width, 3, 2), width // 2
        route, y = unit(x, width, half, 1), unit(x, width, half, 1)
        for _ in range(depth):
            y = w("Add", y, unit(unit(y, half, half, 1), half, half, 3))
        x = unit(w("Concat", y, route, axis=1), width, width, 1)
        features.append((x, width))
    return features[-3:]


def _pyramid(w, features, unit):
    """Pools of three sizes, then upsampling to meet each finer map. Returns three maps, coarsest first."""
    x, width = features.pop()
    pools = [w("MaxPool", x, kernel_shape=[k, k], pads=[k // 2] * 4) for k in (5, 9, 13)]
    maps = [(unit(w("Concat", x, *pools, axis=1), 4 * width, width, 1), width)]
    for finer, channels in reversed(features):
        x = unit(*maps[-1], channels, 1)
        options = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        x = w("Resize", x, w.constant([]), w.constant([1, 1, 2, 2]), **options)
        maps.append(
            (
                unit(unit(w("Concat", x, finer, axis=1), 2 * channels, channels, 1), channels, channels, 3),
                channels,
            )
        )
    return maps


def yolo_nhwc():
    """As converted from TensorFlow at opset 11: channels-last at both ends, explicit padding, Mish spelled out."""
    w = Writer()

    def unit(x, inputs, outputs, size, stride=1):
        if stride == 2:
            x = w.conv(w("Pad", x, w.ints(0, 0, 1, 1, 0, 0, 0, 0)), inputs, outputs, size, 2, pads=[0] * 4)
        else:
            x = w.conv(x, inputs, outputs, size)
        x = w.batch_norm(x, outputs)
        return w("Mul", x, w("Tanh", w("Log", w("Add", w("Exp", x), w.constant(1.0)))))

    x = unit(w("Transpose", "image", perm=[0, 3, 1, 2]), 3, 32, 3)
    outputs = []
    for (y, width), side in zip(
        _pyramid(w, _stages(w, x, unit, (32, 64, 128, 256, 384, 512), (1, 2, 3, 3, 2)), unit), (13, 26, 52)
    ):
        y = w("Transpose", w.conv(y, width, 255, 1, bias=True), perm=[0, 2, 3, 1])
        outputs.append(w("Reshape", y, w.ints(-1, side, side, 3, 85)))
    return w.model([1, 416, 416, 3], outputs, 11, 6)


def yolo_head():
    """Opset 12 at 640x640. Its one output holds boxes in pixels beside scores."""
    w = Writer()

    def unit(x, inputs, outputs, size, stride=1):
        x = w.conv(x, inputs, outputs, size, stride, gain=1.3, bias=True)
        return w("Mul", x, w("Sigmoid", x))

    rows = []
    features = _stages(w, unit("image", 3, 32, 3, 2), unit, (32, 64, 128, 256, 512), (1, 2, 3, 1))
    for (y, width), side in zip(_pyramid(w, features, unit), (20, 40, 80)):
        y = w("Reshape", w.conv(y, width, 255, 1, bias=True), w.ints(1, 3, 85, side, side))
        y = w("Sigmoid", w("Transpose", y, perm=[0, 1, 3, 4, 2]))
        centre, size, scores = (
            w("Slice", y, w.ints(a), w.ints(b), w.ints(4)) for a, b in ((0, 2), (2, 4), (4, 85))
        )
        grid = w.constant(np.indices((side, side)).T[None, None] - 0.5)
        centre = w("Mul", w("Add", w("Mul", centre, w.constant(2.0)), grid), w.constant(640 / side))
        anchors = w.constant(w.rng.uniform(1, 5, (1, 3, 1, 1, 2)) * 640 / side)
        size = w("Mul", w("Pow", w("Mul", size, w.constant(2.0)), w.constant(2.0)), anchors)
        rows.append(w("Reshape", w("Concat", centre, size, scores, axis=4), w.ints(1, -1, 85)))
    return w.model([1, 3, 640, 640], [w("Concat", *rows, axis=1)], 12, 7)


MAKERS = {maker.__name__: maker for maker in (preact_resnet50, yolo_nhwc, yolo_head)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent / "models")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, maker in MAKERS.items():
        model = maker()
        onnx.save(model, folder / f"{name}.onnx")
        shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
        np.savez(folder / f"{name}.npz", image=np.random.default_rng(1).standard_normal(shape, np.float32))
        print("wrote", folder / f"{name}.onnx")


if __name__ == "__main__":
    main()
