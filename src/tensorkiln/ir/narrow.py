"""The element types that come from ml_dtypes. A model's own tensors of these types reach kernels as bits."""

from tensorkiln.ir.types import named

BF16 = named("bfloat16")
FP8, FP8_WIDE = named("float8_e4m3fn"), named("float8_e5m2")

#: These are only moved and cast, never computed in. In memory each element has a byte to itself.
SMALL_INTEGERS = tuple(map(named, ("int4", "uint4", "int2", "uint2")))
SMALL_FLOATS = (
    *(named(f"float8_{form}") for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
    *map(named, ("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn")),
)
NARROW = (BF16, *SMALL_INTEGERS, *SMALL_FLOATS)
