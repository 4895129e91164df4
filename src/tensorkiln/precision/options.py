"""The precisions that each layer may take, fastest first, and the reasons why it may not take others."""

from __future__ import annotations

import difflib
import fnmatch
import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.config import EIGHT_BITS, Abilities
from tensorkiln.errors import Error
from tensorkiln.ir import dims
from tensorkiln.ir import primitives as p
from tensorkiln.ir.graph import Value, groups_of, nodes_of, unmoved
from tensorkiln.ir.types import LARGEST_FP16, OWN_TYPE, PRECISIONS, SMALLEST_FP16
from tensorkiln.passes.forms import Rounded
from tensorkiln.passes.integers import LONGEST_SUM
from tensorkiln.passes.precision import Choice
from tensorkiln.precision.layers import Layer
from tensorkiln.precision.quantisers import fastest_scheme, quantisers
from tensorkiln.precision.ranges import Ranges
from tensorkiln.precision_plan import SCHEMES, Calibration, Seen, Setting

#: How far above its measured peak, and above its guessed scale, a tensor must still fit.
_ABOVE_PEAK, _ABOVE_SCALE = 2, 8
#: A sum of no more terms than this, as over a block's branches, is as safe as an Add.
_FEW_TERMS = 4
#: A quantised input of the model that is this many times its calibrated peak is an error.
_FAR_OUTSIDE = 16
_UNMET = "Leave it out, or let the precision constraints be `prefer` and not `obey`."


def pinned_nodes(
    pins: Sequence[tuple[str, Setting]],
    names: Collection[str],
    products: Collection[str],
    obeys: bool = False,
) -> dict[str, Setting]:
    """By node name. A later pin overrides an earlier one, and a node's exact name is never read as a pattern."""
    found: dict[str, Setting] = {}
    for pattern, setting in pins:
        is_name = pattern in names or (
            pattern.rpartition("#")[0] in names and pattern.rpartition("#")[2].isdecimal()
        )
        if not (matches := [pattern] if is_name else [n for n in names if fnmatch.fnmatchcase(n, pattern)]):
            close = difflib.get_close_matches(pattern, list(products), n=1)
            advice = f"Did you mean '{close[0]}'? " if close else ""
            raise Error(f"no node of the model matches '{pattern}'\n{advice}Was this made for another model?")
        if setting.precision != "fp32" and not any(n in products or n not in names for n in matches):
            message = f"'{pattern}' matches no product, and only those leave FP32"
            if obeys:
                raise Error(f"{message}\n{_UNMET}")
            logging.getLogger("tensorkiln").warning("%s", message)
        found |= dict.fromkeys(matches, setting)
    return found


@dataclass
class Chooser:
    """Unless the engine `is_checked` on sample data, a layer takes the most accurate scheme of its type."""

    target: Abilities
    permitted: Collection[str]
    pins: Mapping[str, Setting]
    calibration: Calibration | None
    ranges: Ranges
    is_checked: bool
    refittable: bool

    def options(self, layers: Sequence[Layer]) -> list[list[Choice]]:
        return list(map(self._ladder, layers))

    def check_pins(self, layers: Sequence[Layer], options: Sequence[Sequence[Choice]]) -> None:
        for layer, (first, *_) in zip(layers, options):
            if (pin := self._pin(layer)) and pin.precision != first.form.precision:
                raise Error(
                    f"'{layer.keys[0]}' cannot be {pin.precision}: {self._obstacle(layer, pin.precision)}\n{_UNMET}"
                )

    def _pin(self, layer: Layer) -> Setting | None:
        pins = [self.pins[name] for name in layer.keys if name in self.pins]
        pins = pins or [self.pins[name] for name in nodes_of(layer.value) if name in self.pins]
        return max(pins, key=lambda setting: PRECISIONS.index(setting.precision), default=None)

    def _seen(self, layer: Layer) -> Seen | None:
        known = self.calibration.layers if self.calibration else {}
        seen = next((known[key] for key in layer.keys if key in known), None)
        if seen and seen.low and len(seen.low) != layer.channels:
            raise Error(
                f"the calibration has {len(seen.low)} channels for '{layer.keys[0]}', which takes {layer.channels}\n"
                "It was made for another model. Calibrate this one."
            )
        return seen

    def _ladder(self, layer: Layer) -> list[Choice]:
        speeds, own, pin = self.target.speeds, layer.own_precision, self._pin(layer)
        if pin and pin.precision in speeds and not self._obstacle(layer, pin.precision):
            return self._choices(layer, pin)
        top = own if speeds.get(own, 0) > speeds["fp32"] and not self._obstacle(layer, own) else "fp32"
        wanted = {*self.permitted, *([pin.precision] if pin else [])}.intersection(speeds)
        names: list[str] = []
        reasons = []
        for name in PRECISIONS[PRECISIONS.index(pin.precision) if pin else 0 :]:
            if name in (top, "fp32"):
                names = [*(n for n in names if name == "fp32" or speeds[n] > speeds[name]), name]
                break
            if name in wanted and (reason := self._obstacle(layer, name) or self._misfit(layer, name)):
                reasons.append(f"not {name}: {reason}")
            elif name in wanted:
                # What is no faster than a more accurate type is of no use.
                names = [*(n for n in names if speeds[n] > speeds[name]), name]
        first = "; ".join(reasons) or (
            OWN_TYPE if names[0] in (own, "fp32") else "the fastest type that is permitted"
        )
        whys = [first, *["moved up to meet the error budget"] * len(names)]
        return [c for name, why in zip(names, whys) for c in self._choices(layer, Setting(name, why))]

    def _obstacle(self, layer: Layer, name: str) -> str | None:
        """Why it cannot be done at all."""
        if isinstance(layer.value.op, p.Attention):
            return None if name in self.target.attention else "attention has no such kernel on this target"
        if name not in EIGHT_BITS:
            return None
        if not layer.has_weights:
            return "it has no constant weights"
        if not math.isfinite(layer.weights.largest_gain):
            return "its weights are not finite"
        if layer.operands[1].size // layer.value.shape[-1] not in range(LONGEST_SUM):
            return "its sums could overflow"
        return None if self._seen(layer) else "calibration has no finite range for its input"

    def _misfit(self, layer: Layer, name: str) -> str | None:
        """Why its operands would overflow or underflow."""
        if name != "fp16":
            return None
        if layer.has_weights:
            weights = layer.weights
            if not weights.by_output.max() <= LARGEST_FP16 or weights.typical_gain > LARGEST_FP16 / 64:
                return f"its weights reach {weights.by_output.max():.3g}"
            if 0 < weights.by_output.max() < SMALLEST_FP16:
                return f"its weights are all below {weights.by_output.max():.2g}"
        seen = self._seen(layer)
        for number, x in enumerate(layer.operands[: 1 if layer.has_weights else 3]):
            if seen and seen.peaks[number:]:
                peak, scale, source = seen.peaks[number] * _ABOVE_PEAK, seen.rms[number], "on the sample data"
            else:
                known, source = self.ranges[x], "going by the weights"
                peak, scale = (
                    known.peak if x.static else min(known.peak, known.scale * _ABOVE_SCALE),
                    known.scale,
                )
                if known.peak > LARGEST_FP16 and _grows(unmoved(x)):
                    return "an operand is a square, an exponential or a sum, with no known bound"
            if peak > LARGEST_FP16:
                return f"{source}, an operand may reach {peak:.3g}"
            if 0 < scale < SMALLEST_FP16:
                return f"{source}, an operand is only about {scale:.2g}"
        return None

    def _result_fits(self, layer: Layer) -> bool:
        """In FP16, with room to spare on both sides of the guess at its scale."""
        seen, source, scale = (
            self._seen(layer),
            self.ranges[layer.operands[0]],
            self.ranges[layer.value].scale,
        )
        if seen and seen.rms and source.scale:
            scale *= seen.rms[0] / source.scale
        return (
            layer.has_weights
            and 64 * SMALLEST_FP16 < scale < LARGEST_FP16 / 64
            and not _has_odd_channels(layer)
        )

    def _choices(self, layer: Layer, setting: Setting) -> list[Choice]:
        """The ways to compute it in one type, fastest first."""
        name, x, seen = setting.precision, layer.operands[0], self._seen(layer)
        if name not in EIGHT_BITS:
            is_lowered = name == "fp16" != layer.own_precision
            guarded = self.refittable and is_lowered and not self._misfit(layer, name)
            rescaled = is_lowered and layer.has_weights and (guarded or _has_odd_channels(layer))
            is_spilled = is_lowered and self.target.speeds[name] > 1 and self._result_fits(layer)
            # Rounding a transformer's residual stream to bfloat16 would be much of the error.
            is_spared = name == "bf16" and self.target.rows_are_cheap and isinstance(layer.value.op, p.MatMul)
            return [
                Choice(
                    Rounded(name),
                    setting.why,
                    rescaled,
                    shared=Rounded("fp32") if is_spared else None,
                    spilled=Rounded(name) if is_spilled else None,
                    guarded=guarded,
                )
            ]
        assert seen is not None
        forms = quantisers(layer, seen, name, self.target)
        if setting.scheme in forms:
            schemes = [setting.scheme]
        else:
            schemes = [
                s for s in SCHEMES[SCHEMES.index(fastest_scheme(layer, seen, self.target)) :] if s in forms
            ]
            schemes = schemes if self.is_checked and schemes else list(forms)[-1:]
        # Where memory is the limit, what would be stored in FP32 around an 8-bit layer is stored in FP16.
        halves = (
            "fp16" in self.permitted and self.target.speeds["fp16"] > 1 and not self._misfit(layer, "fp16")
        )
        spilled = Rounded("fp16") if halves else None
        # A feature map stays in 8 bits for all its readers. A transformer's residual stream cannot.
        shared = spilled or Rounded("fp32") if groups_of(layer.value) is None else None
        is_entry = isinstance(unmoved(x).op, p.Input) and seen.peaks
        limit = _FAR_OUTSIDE * seen.peaks[0] if is_entry and seen.peaks[0] else math.inf
        return [
            Choice(forms[each], setting.why, False, seen.mean, shared, limit, each, spilled, self.refittable)
            for each in schemes
        ]


def _has_odd_channels(layer: Layer) -> bool:
    """Whether the weights of some output channel would overflow FP16, or lose bits in it."""
    sizes = layer.weights.by_output
    return bool(((sizes > LARGEST_FP16) | ((sizes > 0) & (sizes < 4 * SMALLEST_FP16))).any())


def _grows(x: Value) -> bool:
    if isinstance(x.op, p.Reduce) and x.op.kind == "sum":
        return not dims.at_most(dims.product(x.inputs[0].shape[axis] for axis in x.op.axes), _FEW_TERMS)
    is_power = x.fn == "mul" and any(y.fn == "mul" and y.inputs[0] is y.inputs[1] for y in (x, *x.inputs))
    is_total = isinstance(x.op, p.Reduce | p.Scan) and x.op.kind in ("sum", "prod")
    return is_power or is_total or x.fn in ("exp", "pow")
