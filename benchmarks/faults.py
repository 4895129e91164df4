"""Plants single faults in the reference models under FP16 noise, and counts how often blame names the node first.

    python benchmarks/faults.py [--count 40] [--seed 0]

Every other fault is in the engine's kernels, where only the optimised graph is changed. The rest are edits of
the ONNX model, found against the original. A fault that hardly changes the output is drawn again.
"""

import argparse
import copy
import random
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import models
import numpy as np
import onnx
import samples
from onnx import helper, numpy_helper

from tensorkiln import compiler
from tensorkiln.accuracy.measure import relative_error
from tensorkiln.blaming import blame_engine
from tensorkiln.building import Build
from tensorkiln.config import BuildConfig
from tensorkiln.errors import RangeError
from tensorkiln.frontend.importer import import_model
from tensorkiln.frontend.source import read_model
from tensorkiln.ir import primitives as p
from tensorkiln.ir.evaluate import evaluate_values
from tensorkiln.ir.graph import nodes_of
from tensorkiln.ir.reference import Evaluation
from tensorkiln.ir.types import F16, F32
from tensorkiln.passes.forms import table
from tensorkiln.passes.rewriter import Rewriter
from tensorkiln.targets.choice import choose_target

EPSILON = 0.02
PRODUCTS = ("Conv", "MatMul", "Gemm")


def candidates(outline, in_kernel):
    """For each kind of fault, the nodes that can have it."""
    nodes = [node for node in outline.nodes if node.outputs[0] not in outline.constants]
    products = [node for node in nodes if node.op_type in PRODUCTS]
    # Where a norm is spelled out, its epsilon is added just before the root.
    roots = [node for node in nodes if node.op_type == "Sqrt" and node.inputs[0] in outline.producers]
    spelled = [
        outline.producers[node.inputs[0]]
        for node in roots
        if outline.producers[node.inputs[0]].op_type == "Add"
    ]
    norms = [node for node in nodes if node.op_type == "LayerNormalization"]
    weighted = [node for node in products if node.inputs[1] in outline.constants]
    found = {
        "weight": weighted,
        "epsilon": norms + spelled,
        "axis": norms if in_kernel else [node for node in nodes if node.op_type == "Softmax"],
        "padding": [
            node
            for node in nodes
            if any(node.attributes.get("pads", ())) and node.op_type in ("Conv", "MaxPool")
        ],
        "overflow": weighted if in_kernel else products,
        "clipping": weighted if in_kernel else products,
    }
    return {kind: each for kind, each in found.items() if each}


class Saboteur(Rewriter):
    """Changes one primitive of the optimised graph. What taps compute on the side stays right."""

    def __init__(self, graph, kind, node, peak, outline):
        super().__init__([])
        self.main, self.kind, self.node, self.peak = set(graph.values), kind, node, peak
        self.owners = {node.name}
        if kind == "epsilon" and node.op_type == "Add":
            (root,) = outline.consumers[node.outputs[0]]
            self.owners = {reader.name for reader in outline.consumers[root.outputs[0]]}

    def rebuild(self, old, inputs):
        kind, name, op = self.kind, self.node.name, old.op
        is_ours = name in nodes_of(old) or (
            isinstance(op, p.Norm | p.Pool)
            and not self.owners.isdisjoint(origin.name for origin in old.origins)
        )
        if old not in self.main or not is_ours:
            return self.like(old, *inputs)
        if kind == "epsilon":
            op = replace(op, epsilon=EPSILON)
        elif kind == "axis":
            op = replace(op, axes=(old.rank - 2,))
        elif kind == "padding":
            op = replace(op, window=replace(op.window, before=(0,) * len(op.window.before)))
        y = self.add(op, inputs, old.dtype, old.shape)
        if kind == "weight":
            wrong = y * 1.05
        elif kind == "overflow":
            wrong = (y * (2e5 / self.peak)).cast(F16).cast(F32) * (self.peak / 2e5)
        elif kind == "clipping":
            wrong = y.apply("min", self.peak / 4).apply("max", -self.peak / 4)
        else:
            return y
        # Of a merged product, only this node's columns.
        columns = np.repeat([each == name for each in op.nodes], old.shape[-1] // len(op.nodes))
        return (table(self, columns) > 0).select(wrong, y)


def edited(proto, graph, kind, node, peak):
    """The model with the fault, and the nodes that are right to name."""
    proto = copy.deepcopy(proto)
    position, victim = next(pair for pair in enumerate(proto.graph.node) if pair[1].name == node.name)
    attributes = {attribute.name: attribute for attribute in victim.attribute}

    def constant(name, value):
        proto.graph.initializer.append(numpy_helper.from_array(np.asarray(value, np.float32), name))
        return name

    if kind == "weight":
        victim.input[1] = constant(
            "edited", 1.05 * evaluate_values([graph.tensors[victim.input[1]]], {}, {})[0]
        )
    elif kind == "epsilon" and victim.op_type == "Add":
        victim.input[1] = constant("edited", EPSILON)
    elif kind == "epsilon":
        attributes["epsilon"].f = EPSILON
    elif kind == "axis":
        attributes["axis"].i = -2
    elif kind == "padding":
        top, left, bottom, right = attributes["pads"].ints
        attributes["pads"].ints[:] = [0, 0, top + bottom, left + right]
    else:
        if kind == "clipping":
            steps = [("Clip", [constant("low", -peak / 4), constant("high", peak / 4)], {})]
        else:
            up, casts = constant("up", 2e5 / peak), (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT)
            steps = [("Mul", [up], {}), *(("Cast", [], {"to": to}) for to in casts), ("Div", [up], {})]
        names = [*(f"inserted{n}" for n in range(len(steps))), victim.output[0]]
        victim.output[0] = names[0]
        for n, (op_type, others, options) in enumerate(steps):
            new = helper.make_node(op_type, [names[n], *others], [names[n + 1]], f"inserted{n}", **options)
            proto.graph.node.insert(position + 1 + n, new)
        return proto, {"inserted0" if kind == "clipping" else "inserted1"}
    return proto, {node.name}


class Case:
    def __init__(self, name, args):
        self.name, self.target = name, choose_target(args.target)
        self.proto = onnx.load(args.folder / f"{name}.onnx")
        is_real = name != "mobilenetv2" and not args.seeded
        self.feeds = next(samples.real_inputs(name, "test", 1)) if is_real else models.sample_inputs(name)
        self.config = BuildConfig.parse(None, "fp16", {key: x.shape for key, x in self.feeds.items()})
        self.graph = import_model(read_model(self.proto), self.config.profiles)
        clean = Build(self.graph, self.target, self.config)
        self.output = clean.engine.run(self.feeds).popitem()[1]
        found = blame_engine(clean, [self.feeds])
        self.noise = found.judged[0].error
        self.false_alarms = [
            *found.culprits,
            *blame_engine(clean, [self.feeds], ("itself", self.graph)).culprits,
        ]

    def blamed(self, build, against=None):
        try:
            change = relative_error(build.engine.run(self.feeds).popitem()[1], self.output.astype(float))
        except RangeError:
            change = np.inf
        return (blame_engine(build, [self.feeds], against), change) if change > 3 * self.noise else None

    def plant(self, rng, in_kernel):
        kind, nodes = rng.choice(sorted(candidates(self.graph.outline, in_kernel).items()))
        node = rng.choice(nodes)
        peak = float(
            np.abs(Evaluation(self.graph, self.feeds, taps={node.outputs[0]}).taps[node.outputs[0]]).max()
        )
        if not in_kernel:
            proto, right = edited(self.proto, self.graph, kind, node, peak)
            graph = import_model(read_model(proto), self.config.profiles)
            return (
                kind,
                right,
                self.blamed(Build(graph, self.target, self.config), ("the original", self.graph)),
            )
        optimise = compiler.optimise

        def sabotaged(*args):
            return Saboteur(graph := optimise(*args), kind, node, peak, self.graph.outline).run(graph)

        with mock.patch.object(compiler, "optimise", sabotaged):
            return kind, {node.name}, self.blamed(Build(self.graph, self.target, self.config))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=models.NAMES, metavar="NAME")
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--seeded", action="store_true", help="the models have seeded weights")
    parser.add_argument("--folder", type=Path, default=models.FOLDER)
    args = parser.parse_args()
    hits = total = false_alarms = 0
    for name in args.names:
        case, rng = Case(name, args), random.Random(f"{name}{args.seed}")
        false_alarms += len(case.false_alarms)
        print(f"{name}, clean: error {case.noise:.1g}, culprits {case.false_alarms}", flush=True)
        for number in range(args.count // len(args.names)):
            start, result = time.perf_counter(), None
            while not result:
                kind, right, result = case.plant(rng, in_kernel := number % 2 == 0)
            first = next(iter(result[0].culprits), None)
            hits, total = hits + (is_hit := bool(first and first.node in right)), total + 1
            named = (
                f"{first.node} [{first.cause}: {first.detail}], of {len(result[0].culprits)}"
                if first
                else "nothing"
            )
            where = "kernel" if in_kernel else "model"
            print(
                f"  {'right' if is_hit else 'WRONG'}: {kind} in the {where} at {min(right)}, change {result[1]:.2g}; "
                f"named {named} ({time.perf_counter() - start:.0f} s)",
                flush=True,
            )
    print(f"{hits} of {total} named first; {false_alarms} culprits in the clean models")


if __name__ == "__main__":
    main()
