"""From the tables of matrices' rows to their `Comparison`s, many at a time, since calls to torch are what it costs."""

import math
from collections import defaultdict

import torch

from layerproof.stages.projections.measure.compare import SUMS, RowSums
from layerproof.stages.projections.measure.departures import INEXACT_CODES, KINDS
from layerproof.stages.projections.measurements import MAX_LOCATIONS, Blocks, Comparison, Departures, Locations, Proof

# Values under this RMS do nothing to a model. Dead experts sit far below it.
NEGLIGIBLE = 1e-7
PENDING_ROWS = 2**18  # of matrices of one shape: summing them up then takes about 100 MB

Kind = tuple[int, int, int]  # a matrix's rows and columns, and the width of its table
NO_BLOCKS = Blocks()


class Summaries:
    """Takes the tables of row batches in order, and waits for the device only when asked for the results."""

    def __init__(self) -> None:
        self._parts: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._pending: dict[Kind, dict[int, torch.Tensor]] = defaultdict(dict)
        self._figures: list[tuple[Kind, list[int], torch.Tensor]] = []

    def add(self, index: int, shape: tuple[int, ...], first_row: int, table: torch.Tensor) -> torch.Tensor | None:
        """Returns the whole matrix's table once it is complete."""
        (rows, columns), (height, width) = shape, table.shape
        if height < rows:
            self._parts[index].append(table.cpu() if rows > PENDING_ROWS else table)  # no height may fill the device
            if first_row + height < rows:
                return None
            table = torch.cat(self._parts.pop(index))
        pending = self._pending[rows, columns, width]
        pending[index] = table
        if len(pending) * rows >= PENDING_ROWS:
            self._reduce((rows, columns, width))
        return table

    def results(self) -> dict[int, Comparison]:
        for kind in list(self._pending):
            self._reduce(kind)
        return {
            index: _comparison(row, rows, columns)
            for (rows, columns, _), indices, figures in self._figures
            for index, row in zip(indices, figures.tolist(), strict=True)
        }

    def _reduce(self, kind: Kind) -> None:
        pending = self._pending.pop(kind)
        self._figures.append((kind, list(pending), _figures(torch.stack(list(pending.values())), kind[1])))


def comparison(table: torch.Tensor, columns: int) -> Comparison:
    """Of one matrix, at once."""
    return _comparison(_figures(table[None], columns)[0].tolist(), len(table), columns)


def _figures(tables: torch.Tensor, columns: int) -> torch.Tensor:
    """From [matrices, rows, width] to a row of numbers for each matrix, as `_comparison` reads it."""
    tables, height = tables.double(), tables.shape[1]
    rows, totals = RowSums(*tables[..., :SUMS].unbind(-1)), tables.sum(1)
    nothing = columns * NEGLIGIBLE**2  # the energy of a row that does not matter
    worst = (rows.signal / rows.avoidable_error).masked_fill_(rows.avoidable_error <= nothing, math.inf).min(1)
    # Rows that are all but zero have no gain to speak of, and may well be most of a matrix.
    has_gain = rows.signal > (totals[:, :1] * (1e-4 / height)).clamp_(min=nothing)
    gains, count = rows.gain.where(has_gain, math.inf).sort(1).values, has_gain.sum(1, keepdim=True)
    middle = gains.gather(1, torch.cat([(count - 1).clamp_(min=0), count], dim=1) // 2).mean(1, keepdim=True)
    is_mismatch = (rows.mismatches > 0) & ((rows.error > nothing) | (rows.signal > nothing))
    so_far = is_mismatch.cumsum(1)
    firsts = (so_far[:, None] <= torch.arange(MAX_LOCATIONS, device=tables.device)[:, None]).sum(2)
    figures = [totals[:, :4], middle.where(count > 0, 1), *(each[:, None] for each in worst), so_far[:, -1:], firsts]
    if tables.shape[2] > SUMS:
        counts, places = tables[..., SUMS : SUMS + 2 * KINDS].chunk(2, dim=-1)
        places = places + torch.arange(0, height * columns, columns, device=tables.device)[:, None]
        tallies = totals[:, SUMS:]
        tallies[:, KINDS : 2 * KINDS] = places.where(counts > 0, math.inf).amin(1)
        figures += [(counts[..., :1] > 0).sum(1), tallies]
    return torch.cat(figures, dim=1)


def _comparison(figures: list[float], rows: int, columns: int) -> Comparison:
    signal, energy, dot, error, gain, worst_ratio, worst_row, mismatches, *rest = figures
    firsts, tallies = rest[: min(int(mismatches), MAX_LOCATIONS)], rest[MAX_LOCATIONS:]
    is_nothing = max(signal, error) <= rows * columns * NEGLIGIBLE**2
    return Comparison(
        sqnr_db=math.inf if is_nothing else _decibels(signal, error),
        gain=gain,
        rescaled_sqnr_db=_decibels(dot * dot, signal * energy - dot * dot) if dot else -math.inf,
        worst_row=int(worst_row),
        worst_row_db=_decibels(worst_ratio, 1),
        mismatches=Locations(int(mismatches), tuple([(int(row),) for row in firsts])),
        proof=_proof(int(tallies[0]), tallies[1:], columns) if tallies else None,
    )


def _proof(inexact_rows: int, tallies: list[float], columns: int) -> Proof:
    kinds = zip(tallies[:KINDS], tallies[KINDS:], strict=False)
    departures = [Blocks(int(count), *divmod(int(place), columns)) if count else NO_BLOCKS for count, place in kinds]
    inexact, near, lost = map(int, tallies[INEXACT_CODES:])
    return Proof(Departures(*departures), inexact, near, inexact_rows, lost)


def _decibels(signal: float, noise: float) -> float:
    if noise <= 0:
        return math.inf
    ratio = signal / noise
    return -math.inf if ratio == 0 else 10 * math.log10(ratio)
