"""The GPUs that a target can name. Engines choose kernels by a card's architecture, so one row serves several."""

import re
from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    also: str  # its other names, and other cards with the same rules
    capability: tuple[int, int]
    multiplies_fp4: bool = False  # if not, Marlin decodes the weights, and the inputs stay as they are

    @property
    def multiplies_fp8(self) -> bool:
        return self.capability >= (8, 9)


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("a100", "a800 a30 a10 a10g a40 rtx-a6000 rtx-3090 sm80 sm86", (8, 0)),
        Gpu("l40s", "l40 l20 l4 rtx-6000-ada rtx-4090 rtx-4080 sm89", (8, 9)),
        Gpu("h100", "h200 gh200 h800 h20 sm90", (9, 0)),
        Gpu("b200", "b100 gb200 b300 gb300 sm100 sm103", (10, 0), multiplies_fp4=True),
        Gpu(
            "rtx-pro-6000",
            "rtx-pro-6000-blackwell rtx-pro-5000 rtx-pro-4500 rtx-pro-4000 rtx-5090 rtx-5080 rtx-5070 rtx-5070-ti "
            "rtx-5060 rtx-5060-ti sm120",
            (12, 0),
            multiplies_fp4=True,
        ),
        Gpu("dgx-spark", "spark gb10 sm121", (12, 1), multiplies_fp4=True),
    )
}


def gpu_of(card: str) -> Gpu | None:
    """The row for a card, however it is typed: "RTX 5090", "rtx5090" and "5090" are one."""
    return next((gpu for gpu in GPUS.values() if _bare(card) in map(_bare, (gpu.name, *gpu.also.split()))), None)


def _bare(card: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|[-_ ]", "", card.lower())
