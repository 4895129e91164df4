"""Writes docs/api.md from the signatures and docstrings of the public names."""

import inspect
import re
from pathlib import Path

import tensorkiln as tk
from tensorkiln.frontend import vocabulary
from tensorkiln.frontend.context import Context
from tensorkiln.inference import serving

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
MARK = "<!-- The rest is written by tools/api_page.py. -->\n"

#: By heading: the function or class, and a class's public members. Its others are for the commands.
PUBLIC = {
    "tk.build": (tk.build, ""),
    "tk.load": (tk.load, ""),
    "tk.Engine": (
        tk.Engine,
        "run refit save serialize close inputs outputs weights taps precision precision_plan",
    ),
    "tk.Error": (tk.Error, ""),
    "tk.PrecisionPlan": (tk.PrecisionPlan, "load save summary"),
    "tk.export_quantized": (tk.export_quantized, ""),
    "tk.Predictor": (tk.Predictor, "__call__ predict"),
    "tensorkiln.inference.serving.application": (serving.application, ""),
    "tk.custom.numpy_function": (tk.custom.numpy_function, ""),
    "tk.custom.lowering": (tk.custom.lowering, ""),
}
#: The library makes these, so their constructors are left out.
GIVEN = (tk.Engine, tk.Error, tk.PrecisionPlan)
BUILDER = (
    "fill literal size iota reshape transpose move_axis broadcast along narrow flip pad concat take take_along "
    "reduce mean scan matmul axis sizes ints checked require_equal"
)
#: In a docstring, "name: text" or "name, other: text", with its indented lines.
ARGUMENT = re.compile(r"^(\w+(?:, \w+)*): (.*(?:\n +.*)*)", re.MULTILINE)


def call(name, function):
    """Without the annotations, which name private types."""
    if isinstance(function, property):
        return name
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(bare)}".replace("'", '"')


def table(headings, rows):
    lines = (" | ".join(" ".join(cell.split()) for cell in row) for row in (headings, *rows))
    first, *rest = (f"| {line} |" for line in lines)
    return "\n".join([first, "|---" * len(headings) + "|", *rest])


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def described(thing):
    """Its paragraphs, with each one of arguments as a table."""
    assert thing.__doc__, f"{thing} has no docstring"
    for paragraph in inspect.getdoc(thing).split("\n\n"):
        rows = [
            (code(names.split(", ")), text[0].upper() + text[1:])
            for names, text in ARGUMENT.findall(paragraph)
        ]
        yield table(("Argument", "Meaning"), rows) if ARGUMENT.match(paragraph) else paragraph


def public_names():
    for name, (thing, members) in PUBLIC.items():
        yield f"## {name}"
        if thing not in GIVEN:
            yield f"`{call(name, thing)}`"
        yield from described(thing)
        for member in members.split():
            yield f"### `{call(f'{thing.__name__}.{member}', getattr(thing, member))}`"
            yield from described(getattr(thing, member))


def builder():
    yield "### The builder"
    methods = {name: getattr(Context, name) for name in BUILDER.split()}
    yield table(
        ("Method", "Result"),
        [(f"`{call(f'g.{name}', f)}`", next(described(f))) for name, f in methods.items()],
    )
    yield "### Scalar functions"
    yield (
        "`x.apply(name, *others)` maps one over tensors, which broadcast. Operands have one type, which Python's\n"
        "numbers take too. `+ - * / < <= > >= & | ~` and `abs` work on tensors, and `==` and `**` do not.\n"
        "`condition.select(a, b)` chooses, and `x.cast(dtype)` converts. A tensor has a `dtype`, a `rank` and a\n"
        "`shape`, whose sizes may be symbolic."
    )
    rows = [(code(group.names), str(group.operands), group.types) for group in vocabulary.GROUPS]
    yield table(("Functions", "Operands", "Of"), rows)


def page():
    return "\n".join(
        [PAGE.read_text().partition(MARK)[0] + MARK, "\n\n".join([*public_names(), *builder()]), ""]
    )


if __name__ == "__main__":
    PAGE.write_text(page())
