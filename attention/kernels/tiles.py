"""The tile configurations that the kernels offer on each GPU. The plan picks one by timing them."""

from dataclasses import dataclass

ADA, HOPPER = (8, 9), (9, 0)


@dataclass(frozen=True)
class Tiles:
    rows: int
    keys: int
    warps: int
    stages: int
    tma: bool = False
    # GeForce cards multiply twice as fast into fp16. Only the sum over one tile is kept that narrow.
    half_accumulator: bool = False
    most_registers: int | None = None
    specialised: bool = False  # For the Hopper kernel.
    mma: bool = False  # For the `mma.sync` kernel.
    integer_values: bool = False  # Its second product in INT8.

    @property
    def name(self) -> str:
        if self.specialised:
            return "hopper"
        if self.mma:
            return "mma"
        return f"{self.rows}x{self.keys}w{self.warps}s{self.stages}" + "t" * self.tma + "h" * self.half_accumulator


INTERPRETED = Tiles(128, 128, 4, 1)


def padded_head_dim(head_dim: int) -> int:
    """A power of two, and at least the 32 that an INT8 matrix instruction sums over."""
    return max(32, 1 << (head_dim - 1).bit_length())


MMA_HEAD_DIMS = range(40, 129, 8)


def mma_tiles(integer_values: bool = False) -> Tiles:
    """As mma.cu has them. With two strips to a warp, the registers hold the scores of 64 keys."""
    return Tiles(128, 64, 4, 1, half_accumulator=not integer_values, mma=True, integer_values=integer_values)


def specialised_tiles(capability: tuple[int, int], head_dim: int) -> tuple[Tiles, ...]:
    if capability != HOPPER or padded_head_dim(head_dim) not in (64, 128):
        return ()
    return (Tiles(192, 128, 4, 3, most_registers=128, specialised=True),)


def portable_tiles(capability: tuple[int, int], head_dim: int, fp8: bool, triton: tuple[int, ...]) -> tuple[Tiles, ...]:
    if padded_head_dim(head_dim) == 256:
        return (Tiles(64, 32, 8, 2),)
    if capability == HOPPER and triton >= (3, 4):
        # With 168 registers three programs share a core, which is 20% faster.
        return (Tiles(64, 128, 4, 2, tma=True, most_registers=168),) if fp8 else (Tiles(64, 64, 4, 2, tma=True),)
    offered = [Tiles(128, 64, 8, 3)]
    if triton >= (3, 4):  # Triton 3.3 spills registers with it.
        offered.append(Tiles(64, 64, 4, 2))
    if not fp8 or triton >= (3, 6):  # The FP8 product into fp16 is known to compile from that version on.
        offered.append(Tiles(128, 64, 8, 3, half_accumulator=True))
    return tuple(offered)


def multiplies_fp8(capability: tuple[int, int], triton: tuple[int, ...]) -> bool:
    """For RTX 50 cards Triton 3.3 and 3.4 widen FP8 to fp16 first, which only loses accuracy."""
    return capability >= (8, 9) and (capability < (12, 0) or triton >= (3, 5))
