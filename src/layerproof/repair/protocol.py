"""What a kind of repair is: the rules that it mends, and a function from their findings to edits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from layerproof.repair.context import RepairContext
from layerproof.repair.copy.edits import CannotMendError, Edits
from layerproof.report.repairs import Fidelity


class Mend(NamedTuple):
    what: str  # a sentence that holds for each of `names`. Mends with the same one are recorded as one change.
    names: Sequence[str]
    edits: Edits
    fidelity: Fidelity = "exact"
    loss_db: float | None = None


class Left(NamedTuple):
    why: str
    names: Sequence[str] = ()  # none, if it holds for all


Steps = Iterator[Mend | Left]
# Is given all that the findings name. It may raise CannotMendError to leave them all.
MendFunction = Callable[[RepairContext, list[str]], Steps]


@dataclass(frozen=True)
class Repair:
    mend: MendFunction
    rules: tuple[str, ...]
    needs_measurements: bool


def mends(*rules: str, needs_measurements: bool = False) -> Callable[[MendFunction], Repair]:
    """Declares a repair. One that uses the source or changes a matrix must wait until the weights are measured."""
    return lambda mend: Repair(mend, rules, needs_measurements)


def one_by_one(names: Iterable[str], mend: Callable[[str], Mend | None]) -> Steps:
    """A name that cannot be mended is left, and the others go on."""
    for name in names:
        try:
            if step := mend(name):
                yield step
        except CannotMendError as error:
            yield Left(str(error), [name])
