"""The tile configurations that the kernels offer on each GPU. The plan picks one by timing them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tiles:
    rows: int
    keys: int
    warps: int
    stages: int
    tma: bool = False
    # GeForce cards multiply twice as fast into fp16. Only the sum over one tile is kept that narrow.
    half_accumulator: bool = False

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.keys}w{self.warps}s{self.stages}" + "t" * self.tma + "h" * self.half_accumulator


INTERPRETED = Tiles(128, 128, 4, 1)


def padded_head_dim(head_dim: int) -> int:
    """A power of two, and at least the 32 that an INT8 matrix instruction sums over."""
    return max(32, 1 << (head_dim - 1).bit_length())


def tile_choices(capability: tuple[int, int], head_dim: int, fp8: bool, has_tma: bool) -> tuple[Tiles, ...]:
    if padded_head_dim(head_dim) == 256:
        return (Tiles(64, 32, 8, 2),)
    if capability == (9, 0) and has_tma:
        return (Tiles(64, 128, 4, 2, tma=True),) if fp8 else (Tiles(64, 64, 4, 2, tma=True),)
    if fp8:
        return Tiles(64, 64, 4, 2), Tiles(128, 64, 8, 3)
    return Tiles(64, 64, 4, 2), Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 3, half_accumulator=True)
