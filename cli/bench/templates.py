"""What people run: the sizes, steps and samplers of ComfyUI's official templates, on its default flags."""

from dataclasses import dataclass
from typing import Any

from ..instruments.architectures import FEWEST_SPARSE_TOKENS
from .rows import Rows
from .servers import Vram
from .steps import Job
from .tables import table

QUICK_ROWS = ("auto+compile", "stock-again")
ROWS = (
    "auto+compile", "auto", "compile", "host-kitchen", "host-sol", "host-sage+TorchCompileModel", "attention-zeroed",
    "stock-again",
)  # fmt: skip
QUICK_DEPTH, QUICK_STEPS = 0.25, 8
CARD_GIGABYTES = 16


@dataclass(frozen=True)
class Template:
    steps: int
    sampler_name: str
    tokens: int
    cfg: float = 1.0
    scheduler: str = "simple"
    video: bool = False
    # For a model that is paged: the gigabytes that activations, buffers and CUDA take, however few its blocks are.
    working_gigabytes: float | None = None

    def job(self, model: str, depth: float, most_steps: int | None) -> Job:
        """A video model keeps `depth` of its blocks, and as much of the room that the card has for weights."""
        depth, working = depth if self.video else 1.0, self.working_gigabytes
        vram = Vram(True, None if working is None else working + depth * (CARD_GIGABYTES - working))
        sampler = {"cfg": self.cfg, "sampler_name": self.sampler_name, "scheduler": self.scheduler}
        return Job(model, min(self.steps, most_steps or self.steps), vram, sampler, depth)

    def rows_among(self, rows: Rows) -> Rows:
        return {name: row for name, row in rows.items() if name != "host-sol" or self.tokens >= FEWEST_SPARSE_TOKENS}


# Each comment names the source in comfyui-workflow-templates-json 0.1.123.
TEMPLATES = {
    # image_z_image_turbo_int8
    "z-image-int8": Template(8, "res_multistep", 4_256),
    # video_minimax_h3_t2v, with its turbo LoRA
    "h3-int8-lora": Template(8, "res_multistep", 15_783, video=True, working_gigabytes=3.5),
    # video_ltx2_t2v: its second pass, which has the full size
    "ltx-2-fp8": Template(3, "euler_ancestral", 14_080, video=True, working_gigabytes=3.5),
    # video_wan2_2_14B_t2v, with its 4-step LoRA, at 480p; one of its two models takes all the steps
    "wan-2.2-fp8-lora": Template(4, "euler", 32_760, video=True, working_gigabytes=5),
    # text_to_video_wan
    "wan-33-frames": Template(30, "uni_pc", 14_040, cfg=6, video=True),
    # flux_dev_full_text_to_image
    "flux": Template(20, "euler", 4_608),
    # image_sdxl_simple
    "sdxl": Template(25, "dpmpp_2m", 4_096, cfg=7, scheduler="karras"),
}


def overview(tables: list[dict[str, Any]]) -> str:
    """A line for each model, from the figures of `steps.measure`."""

    def cell(figures: dict[str, Any], name: str) -> str:
        if row := figures["rows"].get(name):
            return f"{row['step_ms']:.0f} ms" if name == "stock" else f"{row['speed_up']:.2f}x ({row['error']:.2%})"
        return "failed" if name in figures["failures"] else ""

    names = list(dict.fromkeys(name for figures in tables for name in (*figures["rows"], *figures["failures"])))
    lines = [[figures["model"], *(cell(figures, name) for name in names)] for figures in tables]
    return "\nSpeed over stock, with the error of the final latent\n\n" + table(["model", *names], lines)
