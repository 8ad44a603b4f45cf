"""What to keep in BF16, in words and as lists to paste into a quantiser's recipe."""

import json
from collections.abc import Iterator

from rich.filesize import decimal

from layerproof.report.details import Advice, RestoredQuality
from layerproof.report.document import Block, Line, Verbatim
from layerproof.report.figures import REAL_ERRORS
from layerproof.report.wording import counted, figure, with_error

TITLE = "What to keep in BF16"


def promise(advice: Advice, measured: RestoredQuality) -> str:
    before = figure(measured.mean_kl + measured.won_back, ".3g")
    doubt = ", which is within the error" * (measured.won_back <= REAL_ERRORS * measured.won_back_se)
    return (
        f"With {counted(len(advice.modules), 'module')} restored from the source, which adds "
        f"{decimal(measured.added_bytes)}, the mean KL divergence ({measured.served}) fell from {before} to "
        f"{with_error(measured.mean_kl, measured.mean_kl_se)}: by {with_error(measured.won_back, measured.won_back_se)}"
        f" on the same tokens{doubt}. Top-1 agreement was {figure(measured.top1_agreement, '.1%')}."
    )


def spellings(advice: Advice) -> dict[str, str]:
    """Each producer's list under the words that say where it goes. A JSON list is also one in Python and in YAML."""
    return {
        "For ModelOpt, add each to quant_cfg as a quantizer_name with enable: false:": json.dumps(advice.modelopt),
        "For llmcompressor, add to ignore:": json.dumps(advice.llmcompressor),
    }


def advice_blocks(advice: Advice) -> Iterator[Block]:
    if advice.measured is None:
        yield Line(f"No advice: {advice.reason}.")
        return
    yield Line(promise(advice, advice.measured))
    for where, entries in spellings(advice).items():
        yield from (Line(where), Verbatim(entries))
