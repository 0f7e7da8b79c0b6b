"""float32 on fp16 tensor cores: scale values by a power of two, and split each into hi + lo.

hi + lo holds 22 bits of a value, so hi*hi + hi*lo + lo*hi matches a float32 product. hi alone has
the 11 bits of TF32. `underflow` deals with values too small for their scale.
"""

from typing import Any

import numpy as np

from vlnn.cuda.lang.intrinsics import ptx

SCALED_MAGNITUDE = np.float32(2**14)
ABSOLUTE_ERROR = np.float32(2**-25)  # of a scaled value that is subnormal in fp16

larger_magnitude = ptx(
    "{.reg .f32 t; abs.f32 t, $2; max.f32 $0, $1, t;}", "f", "ff", pure=True
)  # skips NaN

larger_across_lanes = ptx(
    "{.reg .f32 t; shfl.sync.bfly.b32 t, $1, $2, 31, -1; max.f32 $0, $1, t;}", "f", "fr"
)


# Each makes a zero drop out of the minimum. Hopper's turns it into a negative number, which is
# large when unsigned. The other turns it into a NaN, and takes one more instruction.
_EXTREMES = {
    "wgmma": """abs.f16x2 pair, pair; add.rn.f16x2 pair, pair, negative_tiny;
        max.s16x2 $0, $0, pair; min.u16x2 $1, $1, pair;""",
    "mma": """sub.u32 pair, pair, 0x00010001; abs.bf16x2 pair, pair;
        max.bf16x2 $0, $0, pair; min.bf16x2 $1, $1, pair;""",
}


def _extremes_of_halves(method: str, count: int) -> str:
    """Operands 2 onward are two runs of `count` floats, one for each half of the results."""
    pairs = [f"prmt.b32 pair, ${2 + k}, ${2 + count + k}, 0x7632;" for k in range(count)]
    finite = "min.s16x2 $0, $0, largest;" * (method == "wgmma")  # fp16 takes 2**121 for a NaN
    return f""".reg .b32 pair, negative_tiny, largest;
        mov.b32 negative_tiny, 0x80018001; mov.b32 largest, 0x7F7F7F7F;
        mov.b32 $0, 0; mov.b32 $1, 0x7FFF7FFF;
        {"".join(pair + _EXTREMES[method] for pair in pairs)} {finite}"""


def row_extremes(method: str) -> Any:
    """The largest and the smallest non-zero magnitude in two rows of 16, as words of two bf16."""
    return ptx(f"{{{_extremes_of_halves(method, 16)}}}", "rr", "f[32]", pure=True)


next_row_extremes = ptx(
    f"""{{.reg .b32 old<2>; mov.b32 old0, $18; mov.b32 old1, $19;
    {_extremes_of_halves("wgmma", 8)}
    shl.b32 pair, $0, 16; max.s16x2 $0, $0, pair; prmt.b32 $0, old0, $0, 0x7632;
    shl.b32 pair, $1, 16; min.u16x2 $1, $1, pair; prmt.b32 $1, old1, $1, 0x7632;}}""",
    "rr",
    "f[16]rr",
    pure=True,
)
"""extremes(a new second row, `row_extremes` of the old rows). The old second becomes the first."""

larger_pair_across_lanes = ptx(
    "{.reg .b32 t; shfl.sync.bfly.b32 t, $1, $2, 31, -1; max.bf16x2 $0, $1, t;}", "r", "rr"
)

unpack_bf16 = ptx("shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;", "ff", "r", pure=True)

scaling_for = ptx(
    f"""{{.reg .b32 exponent, bits;
    mov.b32 exponent, $2;
    and.b32 exponent, exponent, {0xFF << 23};
    max.u32 exponent, exponent, {15 << 23};
    sub.u32 bits, {(2 * 127 + 14) << 23}, exponent;
    mov.b32 $0, bits;
    sub.u32 bits, exponent, {14 << 23};
    mov.b32 $1, bits;}}""",
    "ff",
    "f",
    pure=True,
)
"""The power of two that brings a magnitude into [2**14, 2**15), and its inverse."""

# Saturating the hi part moves an infinity into the lo one. There it meets only the other
# operand's hi part, so the sum has the infinity and the sign of a plain product.
_split_pair = ptx(
    """{.reg .b16 a, b; .reg .f32 u, v;
    cvt.rn.satfinite.f16x2.f32 $0, $3, $2;
    mov.b32 {a, b}, $0;
    cvt.f32.f16 u, a;
    cvt.f32.f16 v, b;
    sub.f32 u, $2, u;
    sub.f32 v, $3, v;
    cvt.rn.f16x2.f32 $1, v, u;}""",
    "rr",
    "ff",
    pure=True,
)
_round_pair = ptx("cvt.rn.f16x2.f32 $0, $3, $2; mov.b32 $1, 0;", "rr", "ff", pure=True)


def tolerance(planes: int) -> float:
    """The relative error that underflow may add to a value, or to a sum of absolute products."""
    return 2**-18 if planes == 2 else 2**-11


def pair_splitter(planes: int) -> Any:
    """Two scaled values as a word of their hi parts and a word of their lo parts."""
    return _split_pair if planes == 2 else _round_pair


def product_terms(planes: int) -> list[tuple[int, int]]:
    """The planes of (A, B) to multiply. Tensor cores truncate, so small terms go first."""
    return [(1, 0), (0, 1), (0, 0)] if planes == 2 else [(0, 0)]
