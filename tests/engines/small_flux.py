"""diffusers' real Flux, small and with random weights."""

import torch
from diffusers import FluxTransformer2DModel

CALLS = 2  # Of attention, in one pass.
TOLERANCE = 0.005


def small_flux():
    torch.manual_seed(0)
    model = FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, attention_head_dim=32, num_attention_heads=2,
        joint_attention_dim=32, pooled_projection_dim=32, axes_dims_rope=(8, 12, 12),
    )  # fmt: skip
    for weight in model.requires_grad_(False).parameters():
        if weight.ndim > 1:  # The default weights are so small that attention hardly shows.
            weight.normal_(0, weight.shape[1] ** -0.5)
    return model.eval()


def predict(model, seed=0, image_tokens=64):
    generator = torch.Generator().manual_seed(seed)
    image, text, pooled = (
        torch.randn(1, *shape, generator=generator) for shape in ((image_tokens, 16), (16, 32), (32,))
    )
    places = torch.arange(image_tokens)
    with torch.no_grad():
        return model(
            hidden_states=image, encoder_hidden_states=text, pooled_projections=pooled, timestep=torch.tensor([0.5]),
            img_ids=torch.stack([places * 0, places // 8, places % 8], 1).float(), txt_ids=torch.zeros(16, 3),
            return_dict=False,
        )[0]  # fmt: skip


def distance(out, stock):
    return float((out - stock).norm() / stock.norm())
