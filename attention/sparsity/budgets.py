"""A budget for each head: how much risk a block of its queries may leave out. The GPU keeps and steers them."""

from typing import NamedTuple

import torch
from torch import Tensor

FEWEST_TOKENS = 1024
AUDITED_ROWS = 128
AIM, LIMIT = 0.09, 0.15  # Above the aim in its audited rows a head's budget falls. Above the limit it is redone.
ROW_LIMIT = 0.5  # So it is if one audited row is this far off: such rows are too rare for a sample to weigh.
RISK_PER_ERROR = 4.5  # The first budget is the aim times this.
# A budget is the first one times two to the power of its level, which is never above 0: a sample cannot vouch for more.
LOWEST_LEVEL, LARGEST_RISE = -6.0, 0.5
PEAK = 0.25  # Whatever the budget, a tile is kept if one row has this share of its mass there.
# A head's words: its level, and of its last call the work over dense attention's, the error found, 1 if mended,
# and the error left after that.
LEVEL, SHARE, ERROR, MENDED, KEPT, WORDS = range(6)


class Budgets(NamedTuple):
    """What a sparse call is given beside its tensors."""

    words: Tensor  # float32 (batch, heads, WORDS); zeros before the first call.
    phase: int = 0  # Picks the audited rows.
    exact_ends: int = 0  # So many tokens at each end stay exact, as queries and as keys.
    forced_share: float = 0.0  # Only to measure speed: each block keeps this share of its tiles, and none is mended.
    aim: float = AIM

    def worst_error(self) -> Tensor:
        """That the last call left in its audited rows. It stays on the device."""
        return self.words[..., KEPT].max()

    @classmethod
    def fresh(cls, q: Tensor) -> "Budgets":
        return cls(q.new_zeros((q.shape[0], q.shape[2], WORDS), dtype=torch.float32))
