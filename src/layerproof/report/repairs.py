"""What `repair` did to a copy. It is kept in the copy, and in the report of the check that `repair` ends with."""

from typing import Literal

from layerproof.core.identity import ModelIdentity
from layerproof.core.records import Number, Record, Text

Fidelity = Literal["exact", "small loss", "from the source"]


class RepairChange(Record, frozen=True):
    rules: list[str]
    """Those whose findings it answers; none for a change that was asked for."""
    fidelity: Fidelity
    what: Text
    names: list[Text]
    """Every weight or file that it changed."""
    loss_db: Number | None = None
    """The most signal-to-noise ratio that one of them lost."""


class LeftFault(Record, frozen=True):
    rule: str
    is_error: bool
    why: Text
    names: list[Text]
    """The worst few."""


class RepairRecord(Record, frozen=True):
    version: str
    """Of layerproof."""
    original: ModelIdentity
    source: ModelIdentity | None
    targets: list[str]
    changes: list[RepairChange]
    left: list[LeftFault]
