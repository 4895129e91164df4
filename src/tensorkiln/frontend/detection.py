"""NonMaxSuppression, and the two TensorRT plugins that detectors are exported with, lowered onto it."""

import math

import numpy as np

from tensorkiln.frontend import scopes
from tensorkiln.frontend.context import Context, choice
from tensorkiln.frontend.reductions import best_positions
from tensorkiln.frontend.registry import lowers
from tensorkiln.frontend.scopes import Form
from tensorkiln.ir import dims
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import F32, I32, I64


@lowers("NonMaxSuppression")
def non_max_suppression(
    g: Context, boxes: Value, scores: Value, *limits: Value | None, center_point_box: int = 0
) -> Value:
    batch, _, count = scores.shape
    boxes = g.conform(boxes, (batch, count, 4), "there must be one box for each score")
    form, coding = Form(I64, (None, 3)), choice("center_point_box", center_point_box, (0, 1))
    return scopes.call_for_tensors(
        g, "NonMaxSuppression", [boxes, scores, *limits], [form], center_point_box=coding
    )[0]


def _detections(
    g: Context,
    boxes: Value,
    scores: Value,
    most: int,
    overlap: float,
    least: float,
    *,
    together: bool = False,
    margin: float = 0.0,
) -> tuple[Value, Value, Value, Value]:
    """The `most` best survivors of each image: their number, and their boxes, scores and classes (-1 for none).

    `boxes` are corners [batch, box, 1 or class, 4], and `scores` are [batch, box, class]. With `together`,
    boxes of different classes suppress each other too. `margin` is added to the sides that are compared.
    """
    batch, count, classes = scores.shape
    pairs = count * classes
    by_class = g.move_axis(boxes + g.literal(np.array([0, 0, margin, margin]), boxes.dtype), 2, 1)
    ranked = g.move_axis(scores, 2, 1)
    # However the boxes are put into lists, the selected indices flatten to a position in [batch, class, box].
    lists, kinds, length = batch, classes, count
    if together or boxes.shape[2] != 1:
        by_class = g.broadcast(by_class, (batch, classes, count, 4))
        lists, kinds, length = (batch, 1, pairs) if together else (batch * classes, 1, count)
    compared = g.reshape(by_class, (lists, length, 4))
    limits = (g.fill(most, I64), g.fill(overlap, F32), g.fill(least, F32))
    selected = non_max_suppression(g, compared, g.reshape(ranked, (lists, kinds, length)), *limits)
    first, second, third = (g.reshape(g.narrow(selected, 1, n, 1), selected.shape[:1]) for n in range(3))
    flat = (first * g.literal(kinds) + second) * g.literal(length) + third

    # Each image ranks all the survivors, with those of other images last.
    slots = dims.maximum(selected.shape[0], most)
    flat = g.pad(flat, [0], [slots], -1)
    mine = (flat >= 0) & (flat / g.literal(pairs)).apply("eq", g.along(g.iota(batch), 0, 2))
    candidates = mine.select(g.take(g.reshape(ranked, [batch * pairs]), 0, flat), -math.inf)
    order = best_positions(g, candidates, most)
    real, best = g.take_along(mine, 1, order), g.take(flat, 0, order)
    label, box = (
        (best / g.literal(count)).apply("rem", g.literal(classes)),
        best.apply("rem", g.literal(count)),
    )
    found = g.gather(
        boxes, [0, *(g.reshape(index, (batch, most, 1)) for index in (box, label)), 2], (batch, most, 4)
    )
    return (
        g.reduce("sum", real.cast(I32), [1]),
        g.reshape(real, (batch, most, 1)).select(found, 0),
        real.select(g.take_along(candidates, 1, order), 0),
        real.select(label, -1),
    )


def _without_background(g: Context, scores: Value, background: int) -> Value:
    return g.iota(scores.shape[2]).apply("eq", background).select(-math.inf, scores)


@lowers("EfficientNMS_TRT")
@lowers("TRT.EfficientNMS_TRT")
def efficient_nms(
    g: Context,
    boxes: Value,
    scores: Value,
    anchors: Value | None = None,
    *,
    score_threshold: float,
    iou_threshold: float,
    max_output_boxes: int,
    background_class: int = -1,
    score_activation: int = 0,
    box_coding: int = 0,
    class_agnostic: int = 0,
    plugin_version: str = "1",
    plugin_namespace: str = "",
) -> list[Value]:
    def halves(x: Value) -> list[Value]:
        x = x if x.rank == 4 else g.reshape(x, (*x.shape[:2], 1, 4))
        return [g.narrow(x, 3, start, 2) for start in (0, 2)]

    first, second = halves(boxes)
    if anchors is not None:
        place, size = halves(anchors)
        first, second = (
            (first * size + place, second.apply("exp") * size)
            if box_coding
            else (first + place, second + size)
        )
    if choice("box_coding", box_coding, (0, 1)):
        first, second = first - second * 0.5, first + second * 0.5
    scores = _without_background(g, scores.apply("sigmoid") if score_activation else scores, background_class)
    # The plugin keeps a score that equals its threshold.
    least = float(np.nextafter(np.float32(score_threshold), np.float32(-np.inf)))
    corners = g.concat([first, second], 3)
    *found, labels = _detections(
        g, corners, scores, max_output_boxes, iou_threshold, least, together=bool(class_agnostic)
    )
    return [*found, labels.apply("max", 0).cast(I32)]


@lowers("BatchedNMSDynamic_TRT")
@lowers("TRT.BatchedNMSDynamic_TRT")
def batched_nms(
    g: Context,
    boxes: Value,
    scores: Value,
    *,
    topK: int,
    keepTopK: int,
    scoreThreshold: float,
    iouThreshold: float,
    numClasses: int | None = None,
    shareLocation: int = 1,
    backgroundLabelId: int = -1,
    isNormalized: int = 1,
    clipBoxes: int = 1,
    scoreBits: int = 16,
    caffeSemantics: int = 1,
    plugin_version: str = "1",
    plugin_namespace: str = "",
) -> list[Value]:
    # `scoreBits` only lets the plugin sort more coarsely.
    batch, count, classes = scores.shape
    g.require_equal(classes, numClasses or classes, "numClasses must match the scores")
    boxes = g.conform(
        boxes, (batch, count, 1 if shareLocation else classes, 4), "the boxes must match the scores"
    )
    ranked = g.move_axis(_without_background(g, scores, backgroundLabelId), 1, 2)
    if not dims.at_most(count, topK):
        best = best_positions(g, ranked, dims.minimum(count, topK))
        ranked = g.scatter(
            g.fill(-math.inf, ranked.dtype, ranked.shape), [0, 1, best], g.take_along(ranked, 2, best)
        )
    margin = float(not isNormalized and caffeSemantics)
    total, found, confidences, labels = _detections(
        g, boxes, g.move_axis(ranked, 2, 1), keepTopK, iouThreshold, scoreThreshold, margin=margin
    )
    return [
        total,
        found.apply("max", 0).apply("min", 1) if clipBoxes else found,
        confidences,
        labels.cast(scores.dtype),
    ]
