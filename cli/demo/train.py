"""Makes the demo's weights by flow matching. Needs torch 2.9, scikit-image and ComfyUI's requirements.

PYTHONPATH=<ComfyUI> python -P cli/demo/train.py <seconds>
"""

import json
import runpy
import sys
import time
from pathlib import Path

import skimage.data
import torch
from comfy.cli_args import args
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

demo = runpy.run_path(str(Path(__file__).parents[2] / "__init__.py"))["_import"]("cli.demo.model")
PHOTOGRAPHS = {"cat": skimage.data.chelsea, "coffee": skimage.data.coffee, "rocket": skimage.data.rocket}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCH, CROPS = (64, 2048) if DEVICE.type == "cuda" else (4, 256)


def random_crops(prompt: str) -> Tensor:
    """Squares of 70 to 100% of the height, half of them mirrored. The seed's part is to choose among them."""
    photograph = torch.from_numpy(PHOTOGRAPHS[prompt]()).permute(2, 0, 1)[None].to(DEVICE) / 255
    height, width = photograph.shape[2:]
    side, mirror = 0.7 + 0.3 * torch.rand(CROPS), torch.randn(CROPS).sign()
    extent = torch.stack([side * height / width, side], 1)
    centre = (torch.rand(CROPS, 2) * 2 - 1) * (1 - extent) * torch.tensor([0.5, 1])
    extent[:, 0] *= mirror
    placement = torch.cat([extent.diag_embed(), centre[..., None]], 2).to(DEVICE)
    grid = functional.affine_grid(placement, [CROPS, 3, demo.PIXELS, demo.PIXELS], align_corners=False)
    return functional.grid_sample(photograph.expand(CROPS, -1, -1, -1), grid, "bicubic", "border", align_corners=False)


def new_model() -> nn.Module:
    args.cpu, args.use_pytorch_cross_attention = DEVICE.type == "cpu", True
    import comfy.model_management
    from comfy.ldm.wan.model import WanModel

    comfy.model_management.in_training = True  # Its fused RoPE has no backward pass.
    model = WanModel(dim=256, ffn_dim=512, num_heads=2, num_layers=5, text_dim=demo.TEXT_WIDTH, operations=nn)
    for name, weight in model.named_parameters():
        if name.endswith(("modulation", "head.weight", "time_projection.1.weight")):
            nn.init.zeros_(weight)
    for block in model.blocks:
        block.compile()
    return model.to(DEVICE)


def train(seconds: float) -> None:
    torch.manual_seed(0)
    latents = torch.cat([demo.encode(random_crops(prompt)) for prompt in demo.PROMPTS])
    prompts = torch.stack(list(map(demo.encode_prompt, demo.PROMPTS))).to(DEVICE)
    model = new_model()
    matrices = {name: w for name, w in model.named_parameters() if name.startswith("blocks") and w.ndim == 2}
    others = [w for name, w in model.named_parameters() if name not in matrices]
    optimisers = [
        torch.optim.Muon(list(matrices.values()), weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=0, fused=True),
    ]
    step, progress, started = 0, 0.0, 0.0
    while progress < 1:
        chosen = torch.randint(len(latents), (BATCH,), device=DEVICE)
        clean, sigma = latents[chosen], (1.4 * torch.randn(BATCH, device=DEVICE) + 1.4).sigmoid()
        noise = torch.randn_like(clean)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            velocity = model(clean.lerp(noise, sigma.view(-1, 1, 1, 1, 1)), sigma * 1000, prompts[chosen // CROPS])
        loss = functional.mse_loss(velocity.float(), noise - clean)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = 3e-3 * min((step + 1) / 100, 1, (1 - progress) / 0.6)
            optimiser.step()
            optimiser.zero_grad()
        started = started or time.monotonic()  # After the first step, which compiles.
        if step % 200 == 0:
            print(f"step {step}, {progress:.0%}: loss {loss.item():.4f}", flush=True)
        step, progress = step + 1, (time.monotonic() - started) / seconds
    weights = {name: weight.half().cpu() for name, weight in model.state_dict().items()}
    config = json.dumps({"transformer": {"text_dim": demo.TEXT_WIDTH}})
    save_file(weights, demo.WEIGHTS, {"config": config, "steps": str(step), "credit": demo.__doc__})


if __name__ == "__main__":
    train(float(sys.argv[1]))
