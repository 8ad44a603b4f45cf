"""How far are the model's predictions from its source's, and in which layer do they part?"""

from pathlib import Path

import torch

from layerproof.checkpoint.model import Checkpoint
from layerproof.checks.quality.text import read_text
from layerproof.device.lease import lease
from layerproof.home import area
from layerproof.report.record import Outcome
from layerproof.settings import Settings


def check_quality(shards: Checkpoint, source: Checkpoint, settings: Settings) -> Outcome:
    text = read_text(settings.quality)
    with lease(settings.device) as worker:
        return worker.call(_quality, shards, source, text, area("results"), settings)


def _quality(
    device: torch.device, shards: Checkpoint, source: Checkpoint, text: str, cache: Path, settings: Settings
) -> Outcome:
    from layerproof.checks.quality.judgement import judge_quality  # only the worker imports transformers

    return judge_quality(device, shards, source, text, cache, settings)
