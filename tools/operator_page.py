"""Writes the table of operators in docs/operators.md, from the lowerings and from ONNX's schemas."""

from collections import defaultdict
from pathlib import Path

import onnx

from tensorkiln.frontend import functions, registry
from tensorkiln.frontend.importer import OLDEST_OPSET
from tensorkiln.ir import host

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
MARK = "<!-- The rest is written by tools/operator_page.py. -->\n"

_RANDOM = "Not the numbers of other runtimes. With `seed`, the same in every run"
LIMITS = {
    "Cast": "No strings. A float that an integer type cannot hold saturates",
    "Constant": "No strings or sparse tensors",
    "Conv": "The weights' shape must be static",
    "ConvTranspose": "The weights' shape must be static",
    "Div": "An integer divided by zero is zero",
    "Dropout": "No training mode",
    "MatMul": "Integers wider than a byte, and float64, are not tiled",
    "Reshape": "The rank must be static. A dynamic size that is 0 means 0, and does not copy the input's",
    "Resize": "Integers are rounded, as by ONNX's reference. ONNX Runtime truncates them",
    "Scan": "No `sequence_lens` (opset 8)",
    "ScatterElements": "With a reduction, updates along the axis run one after another",
    "ScatterND": "With a reduction, index tuples run one after another",
    "Squeeze": "With no `axes`, each dynamic size is a branch, and there may be four",
    "com.microsoft.Attention": "No rotary embedding, shared past buffer or 4-D mask",
    "com.microsoft.MultiHeadAttention": "No shared past buffer or cache indirection",
    **dict.fromkeys(["Bernoulli", "Multinomial"], _RANDOM),
    **{f"Random{kind}{like}": _RANDOM for kind in ("Normal", "Uniform") for like in ("", "Like")},
}


def table():
    versions = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain in ("", "ai.onnx.preview") and not schema.deprecated:
            versions[f"{schema.domain}.{schema.name}".lstrip(".")].append(schema.since_version)
    lines = ["| Operator | Versions | Runs as | Limits |", "|---|---|---|---|"]
    for name in sorted({*versions, *registry.operators()}, key=lambda name: ("." in name, name)):
        if name.startswith(("TRT.", "acme.")):
            continue
        domain, _, op_type = name.rpartition(".")
        known = sorted(versions.get(name, [1]))
        known = [n for n, later in zip(known, [*known[1:], 10**6]) if later > OLDEST_OPSET]
        lowered = [n for n in known if registry.find(name, max(n, OLDEST_OPSET))]
        defined = [
            n
            for n in known
            if functions.schema_with_body(domain, op_type, n if domain else max(n, OLDEST_OPSET))
        ]
        how = "kernels" if lowered else "kernels, from ONNX's function body" if defined else "refused"
        how = "a host step" if name in host.OPERATORS else "kernels, then a DFT" if name == "STFT" else how
        shown = ", ".join(map(str, sorted({*lowered, *defined})))
        reason = functions.refusal(name)
        lines.append(f"| {name} | {shown} | {how} | {LIMITS.get(name, f'For {reason}' if reason else '')} |")
    return "\n".join(lines) + "\n"


def page():
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n" + table()


if __name__ == "__main__":
    PAGE.write_text(page())
