"""Did calibration leave its settings in the tokenizer?"""

import json
import re
from typing import Any

from layerproof.checkpoint.files import Files, LocalFiles, read_json
from layerproof.checkpoint.model import unreadable
from layerproof.checks.structure.files import damage_findings
from layerproof.checks.structure.survey import Results, Survey
from layerproof.report.findings import Severity
from layerproof.report.rules.config import TOKENIZER_TRUNCATES

TOKENIZER = "tokenizer.json"
HEAD_BYTES = 4096  # the tokenizers library writes "truncation" as the second key, ahead of megabytes of vocabulary

_TRUNCATION = re.compile(rb'"truncation"\s*:\s*(null|\{[^{}]*\})')


def tokenizer_truncation(survey: Survey) -> Results:
    files = survey.checkpoint.files
    if TOKENIZER not in files.sizes:
        return
    try:
        truncation = _truncation(files)
    except (ValueError, OSError) as error:
        yield from damage_findings([unreadable(files, TOKENIZER, error)])
        return
    context = survey.architecture.size("max_position_embeddings", "n_positions")
    match truncation:
        case {"max_length": int(length)}:
            message = f"{TOKENIZER} cuts every text to {length:,} tokens"
            message += f"; the model takes {context:,}." if context else "."
            severity: Severity = "warning" if length >= context > 0 else "error"
            yield TOKENIZER_TRUNCATES.at(message, [TOKENIZER], severity=severity)


def _truncation(files: Files) -> Any:
    if not isinstance(files, LocalFiles) and (match := _TRUNCATION.search(files.read(TOKENIZER, 0, HEAD_BYTES))):
        return json.loads(match[1])
    return read_json(files, TOKENIZER).get("truncation")
