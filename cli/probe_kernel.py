"""The smallest kernel that needs all of Triton's tools: the C compiler, Python's headers and the assembler."""

import triton
import triton.language as tl


@triton.jit
def double(pointer, size: tl.constexpr):
    places = pointer + tl.arange(0, size)
    tl.store(places, 2 * tl.load(places))
