"""Names the hardware and software that a measurement or a crash belongs to."""

import platform

import torch


def describe_device(device: torch.device) -> str:
    if device.type != "cuda":
        return f"{device.type} {platform.machine()}, torch {torch.__version__}"
    gpu = torch.cuda.get_device_properties(device)
    return (
        f"{gpu.name} (sm{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs), "
        f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    )
