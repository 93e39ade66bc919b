"""The Hopper kernel's softmax: from a tile of integer scores to the left operand of the second product.

Probabilities are relative to `max_score`, in base 2, which no score of the tile exceeds.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .forward import FP8_HEADROOM
from .packing import KEY_BIASES, ROUNDER, ROUNDER_BITS

LARGEST_BYTE = gl.constexpr(126.0)  # 448 in e4m3. The next is NaN.
# Each takes four values and leaves their bytes in the first of four results. Handed out of a branch as single bytes,
# they would be taken apart and put together again.
FOUR_TO_ONE = gl.constexpr("=r,=r,=r,=r,r,r,r,r")
ROUND_TO_FP8 = gl.constexpr(
    "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $5, $4; cvt.rn.satfinite.e4m3x2.f32 high, $7, $6;"
    " mov.b32 $0, {low, high}; }"
)
ROUND_TO_BYTES = gl.constexpr(
    "{ .reg .b32 a, b, c, d, high; cvt.rni.s32.f32 a, $4; cvt.rni.s32.f32 b, $5; cvt.rni.s32.f32 c, $6;"
    " cvt.rni.s32.f32 d, $7; cvt.pack.sat.u8.s32.b32 high, d, c, 0; cvt.pack.sat.u8.s32.b32 $0, b, a, high; }"
)


@gluon.jit
def as_operand(p, acc, BITS: gl.constexpr):
    """For a product that goes to `acc`."""
    return gl.convert_layout(p, gl.DotOperandLayout(0, acc.type.layout, 32 // BITS), assert_trivial=True)


@gluon.jit
def in_words(x, acc, ROUNDING: gl.constexpr):
    # In this key order the accumulator's registers are already the FP8 operand's.
    x = x.reshape(x.shape[0], x.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(x.shape[0], x.shape[1])
    return gl.inline_asm_elementwise(ROUNDING, FOUR_TO_ONE, [as_operand(x, acc, 8)], gl.int32, True, 4)


@gluon.jit
def from_words(words):
    data = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [words], gl.int8, True, 4)
    return data.to(gl.float8e4nv, bitcast=True)


@gluon.jit
def running_max(floor, scores, scale):
    """Rounded up, so that no probability passes the largest. It keeps a NaN, which bytes cannot show."""
    top = gl.max(scores, 1).to(gl.float32)  # Hopper takes the largest of three integers in one instruction.
    assembly: gl.constexpr = "{ .reg .f32 top; mul.rp.f32 top, $1, $2; max.NaN.f32 $0, top, $3; }"
    return gl.inline_asm_elementwise(assembly, "=r,r,r,r", [top, scale, floor], gl.float32, True, 1)


@gluon.jit
def powers_as_bytes(scores, scale, max_score, acc):
    """A float's bits are nearly its logarithm, in e4m3 eight steps to a doubling. So no exponential is taken.

    A probability is then 3.2% off and not 2.7%, and the kernel is a quarter faster.
    """
    assembly: gl.constexpr = "fma.rm.f32 $0, $1, -8.0, $2;"  # Rounded down, to stay below NaN.
    largest = gl.full_like(max_score, LARGEST_BYTE)
    offset = gl.inline_asm_elementwise(assembly, "=r,r,r", [max_score, largest], gl.float32, True, 1)
    return in_words(scores.to(gl.float32) * (scale * 8.0)[:, None] + offset[:, None], acc, ROUND_TO_BYTES)


@gluon.jit
def start_of(biases, is_biased, KEYS: gl.constexpr):
    """A tile's biases. With a list of tiles, `is_biased` is one more than the tile's number."""
    if len(biases) == 1:
        return biases[0]
    else:
        metadata, summary_biases, first_summary = biases
        tile = is_biased.to(gl.int32) - 1
        own = metadata + tile * (KEY_BIASES + KEYS) + KEY_BIASES
        return gl.where(tile < first_summary, own, summary_biases + (tile - first_summary) * KEYS)


@gluon.jit
def probabilities(scores, scale, floor, biases, is_biased, acc, FP8: gl.constexpr):
    """A tile's probabilities, and their `max_score`, which is at least `floor`.

    No matrix product may stand in these branches: ptxas 12.8 lets one use a descriptor that only the other sets.
    """
    if is_biased != 0:
        slots = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        bias = gl.load(start_of(biases, is_biased, scores.shape[1]) + slots)
        # Converted another way than below, or the compiler shares the conversion and runs out of registers.
        biased = ((scores + ROUNDER_BITS).to(gl.float32, bitcast=True) - ROUNDER) * scale[:, None] + bias[None, :]
        max_score = gl.maximum(floor, gl.max(biased, 1))
        if FP8:
            p = in_words(gl.exp2(biased - max_score[:, None] + FP8_HEADROOM), acc, ROUND_TO_FP8)
        else:
            p = gl.exp2(biased - max_score[:, None]).to(gl.float16)
    else:
        max_score = running_max(floor, scores, scale)
        if FP8:
            p = powers_as_bytes(scores, scale, max_score, acc)
        else:
            p = gl.exp2(scores.to(gl.float32) * scale[:, None] - max_score[:, None]).to(gl.float16)
    if FP8:
        return from_words(p), max_score
    else:
        return as_operand(p, acc, 16), max_score
