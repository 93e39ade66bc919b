"""What exists to be installed. The addresses and hashes are those that other installers publish."""

from typing import NamedTuple
from urllib.parse import quote


class Download(NamedTuple):
    url: str
    sha256: str = ""


# By torch's minor version. The package does not depend on torch, so nothing else keeps the two in step.
TRITON_WINDOWS = {
    (2, 7): "3.3.1.post21",
    (2, 8): "3.4.0.post21",
    (2, 9): "3.5.1.post24",
    (2, 10): "3.6.0.post26",
    (2, 11): "3.6.0.post26",
    (2, 12): "3.7.1.post27",
    (2, 13): "3.7.1.post27",
    (2, 14): "3.8.0.post29",
    (2, 15): "3.9.0.post30",
    (2, 16): "3.9.0.post30",
}

# By Python's minor version; the patch level need not match.
_HEADERS = (
    "https://github.com/woct0rdho/triton-windows/releases/download/v3.0.0-windows.post1/python_{}_include_libs.zip"
)
HEADERS = {
    (3, 10): Download(_HEADERS.format("3.10.11")),
    (3, 11): Download(_HEADERS.format("3.11.9")),
    (3, 12): Download(_HEADERS.format("3.12.7"), "145cde69c753dd5a78f4525ef1f5cbe0f2642678fdefd9e79e2bbea1a91d80ea"),
    (3, 13): Download(_HEADERS.format("3.13.2"), "e3e8c3abb17ea8de1cd2cd264ad15aae3de5eb7dc61ab37cb1a3d07f9c86238d"),
}

SAGE_RELEASES = "https://github.com/woct0rdho/SageAttention/releases"
SAGE_OLDEST_TORCH = (2, 10)
SAGE_OLDEST_CUDA = (12, 8)
SAGE_GENERATIONS = (80, 86, 89, 90, 120)


def _sage(cuda: str, sha256: str) -> tuple[str, Download]:
    # Not "latest": builds before post6 can give NaN on ragged lengths, and post7 is for AMD.
    version = f"2.2.0+{cuda}torch2.10.0andhigher.post6"
    file = quote(f"sageattention-{version}-cp310-abi3-win_amd64.whl")
    return version, Download(f"{SAGE_RELEASES}/download/v2.2.0-windows.post6/{file}", sha256)


# By the major version of torch's CUDA.
SAGE = {
    12: _sage("cu128", "103e06df49486daa87c3338bf2490ada2b074da1422f2b90566a8f2f81a6b76e"),
    13: _sage("cu130", "1635283f5c01ec3cda58a784d0d7eabbcaffaf9511d1b263db4750e1ed7958bb"),
}

FA3_FWD = "0.0.3"  # Built for CUDA 13 and torch's stable ABI.
FA3_OLDEST_TORCH = (2, 10)
