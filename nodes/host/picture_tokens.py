"""How many of an attention call's tokens are the picture or video itself. Sparse attention keeps the others exact."""

import math

from torch import nn

from ...runtime.tensors import tensors_in
from .model_call import HostCall

USUAL_PATCHES = (1, 2, 4)  # Of a network that names none, such as a UNet at its first three levels.


def picture_tokens(network: nn.Module, call: HostCall) -> tuple[int, ...]:
    """The counts that it can be. There is none for sound alone."""
    latent = next(tensors_in([call.args, call.kwargs.get("x")]), None)
    if latent is None or latent.ndim < 4:
        return ()
    patch, axes = getattr(network, "patch_size", None), tuple(latent.shape[2:])
    if isinstance(patch, list | tuple) and all(isinstance(side, int) for side in patch):
        patches = [tuple(patch)]
    else:
        patches = [(side, side) for side in ((patch,) if isinstance(patch, int) else USUAL_PATCHES)]
    in_time = (getattr(network, "patch_size_t", None) or 1,) * len(axes)
    return tuple(
        math.prod(math.ceil(size / side) for size, side in zip(axes, (in_time + each)[-len(axes) :], strict=True))
        for each in patches
    )
