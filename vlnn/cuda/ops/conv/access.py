"""Loads and stores with bounds checks, and the tensor-core kernels' accesses by address."""

from typing import Any

import numpy as np

from vlnn.cuda.lang.intrinsics import device_function, ptx, registers
from vlnn.cuda.ops.conv.gemm import Matrix
from vlnn.cuda.ops.conv.layout import SHORT_SIDE

address_of = ptx("cvta.to.global.u64 $0, $1;", "l", "l", pure=True)
shared_address = ptx(
    "{.reg .u64 p; cvta.to.shared.u64 p, $1; cvt.u32.u64 $0, p;}", "r", "l", pure=True
)

read_shared_coordinate = ptx(
    "{.reg .b64 yx; ld.shared.v2.b64 {$0, yx}, [$3]; mov.b64 {$1, $2}, yx;}", "lrr", "r"
)
write_global_coordinate = ptx(
    "{.reg .b64 yx; mov.b64 yx, {$2, $3}; st.global.v2.b64 [$0], {$1, yx};}", "", "llrr"
)
write_shared_coordinate = ptx(
    "{.reg .b64 yx; mov.b64 yx, {$2, $3}; st.shared.v2.b64 [$0], {$1, yx};}", "", "rlrr"
)
write_short_coordinate = ptx("st.global.v2.b32 [$0], {$1, $2};", "", "lrr")
read_word = ptx("ld.shared.b32 $0, [$1];", "r", "r")
read_words = ptx("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", "rrrr", "r")
read_floats = ptx("ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];", "ffff", "r")
write_float = ptx("st.global.f32 [$0], $1;", "", "lf")
write_word = ptx("st.global.b32 [$0], $1;", "", "lr")
write_words = ptx("st.global.v4.b32 [$0], {$1, $2, $3, $4};", "", "lrrrr")


def _if_inside(first: int, *instructions: str) -> str:
    y, x, height, width = (f"${first + i}" for i in range(4))
    guarded = "".join(f"@p {instruction};" for instruction in instructions)
    return f"""{{.reg .pred p;
    setp.lt.u32 p, {y}, {height};
    setp.lt.and.u32 p, {x}, {width}, p;
    {guarded}}}"""


def _zeros(count: int) -> str:
    return "".join(f"mov.f32 ${i}, 0f00000000;" for i in range(count))


def _vector(count: int) -> str:
    return f".v{count}.f32" if count > 1 else ".f32"


def _loader(count: int) -> Any:
    """load(address, y, x, height, width): a tuple of floats, which are zero outside the image."""
    load = f"ld.global{_vector(count)} {registers(0, count)}, [${count}]"
    return ptx(_zeros(count) + _if_inside(count + 1, load), "f" * count, "lrrrr")


def element_loader(real: Any) -> Any:
    """load(source, offset, y, x, height, width): an element, or zero outside the image.

    Written as a branch, each load would wait for the address of the one before.
    """
    size = np.dtype(real).itemsize

    def simulated(source: Any, offset: int, y: int, x: int, height: int, width: int) -> Any:
        return source[offset] if 0 <= y < height and 0 <= x < width else real(0)

    text = f"""{{.reg .b64 at;
    cvta.to.global.u64 at, $1;
    mad.lo.s64 at, $2, {size}, at;
    mov.f{8 * size} $0, 0.0;
    {_if_inside(3, f"ld.global.f{8 * size} $0, [at]")}}}"""
    return ptx(text, np.dtype(real).char, "llrrrr", simulated=simulated)


def _storer(count: int) -> Any:
    """store(address, y, x, height, width, *floats), which does nothing outside the image."""
    store = f"st.global{_vector(count)} [$0], {registers(5, count)}"
    return ptx(_if_inside(1, store), "", "lrrrr" + "f" * count)


load_one, load_two, load_four = _loader(1), _loader(2), _loader(4)
store_one, store_two, store_four = _storer(1), _storer(2), _storer(4)

prefetch = ptx(_if_inside(1, "prefetch.global.L2 [$0]"), "", "lrrrr")

shorten = ptx(
    f"{{.reg .b32 y; max.s32 y, $1, {-2 * SHORT_SIDE}; mad.lo.s32 $0, y, 65536, $2;}}",
    "r",
    "rr",
    pure=True,
)
"""A y and an x in the halves of one word, so that one addition moves both."""

load_two_short = ptx(
    """{.reg .pred p; .reg .b32 past, left; .reg .b64 at;
    mov.f32 $0, 0f00000000;
    mov.f32 $1, 0f00000000;
    add.s32 past, $3, $6;
    sub.s32 left, $4, $6;
    or.b32 past, past, left;
    and.b32 past, past, 0x80008000;
    setp.eq.u32 p, past, 0;
    mad.wide.s32 at, $5, 4, $2;
    @p ld.global.v2.f32 {$0, $1}, [at];}""",
    "ff",
    "lrrrr",
)
"""load(address, distance from the first pixel, distance to the last, a short coordinate)."""

_RUN = "".join(f"ld.global.v4.f32 {registers(4 * j, 4)}, [at+{64 * j}];" for j in range(4))
load_run = ptx(
    f"""{{.global .align 16 .b8 zeros[256];
    .reg .b64 at;
    mov.u64 at, zeros;
    {_if_inside(17, "mov.u64 at, $16")}
    {_RUN}}}""",
    "f[16]",
    "lrrrr",
)
"""Fills an array by `load_four`s 16 elements apart. Loading zeros is cheaper than setting them."""


@device_function
def at_sum(matrix: Matrix, first: Any, second: Any) -> Any:
    """The arguments of a load or a store, from two coordinates of which one holds an address."""
    return (
        first[0] + second[0],
        first[1] + second[1],
        first[2] + second[2],
        matrix.height,
        matrix.width,
    )
