"""Lays labelled pictures side by side."""

from collections.abc import Mapping

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

SIDE, MARGIN, LINE = 384, 12, 28


def sheet(pictures: Mapping[str, Tensor], caption: str) -> Image.Image:
    """Each picture is (1, 3, height, width), from 0 to 1, under its label."""
    page = Image.new("RGB", (len(pictures) * (SIDE + MARGIN) + MARGIN, SIDE + 2 * (LINE + MARGIN)), "white")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(17)
    for column, (label, picture) in enumerate(pictures.items()):
        left = MARGIN + column * (SIDE + MARGIN)
        pixels = (picture[0].clamp(0, 1) * 255).round().byte().permute(1, 2, 0).numpy()
        page.paste(Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.LANCZOS), (left, MARGIN + LINE))
        pen.text((left, MARGIN), label, "black", font)
    pen.text((MARGIN, SIDE + LINE + 2 * MARGIN), caption, "black", font)
    return page
