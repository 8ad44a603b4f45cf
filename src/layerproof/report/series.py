"""The checkpoints of a watched entry in order, and the board of every entry's latest verdicts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from layerproof.report.charts.trend import TrendPoint, trend_chart
from layerproof.report.document import Badge, Block, Figure, Heading, Inline, Line, Link, Name, Picture, Table
from layerproof.report.headline import model_key
from layerproof.report.markdown import Page, escape, to_markdown
from layerproof.report.ranking import SQNR
from layerproof.report.wording import counted, figure, shortened

BOARD_KEY = "board"
SERIES_ROWS = 500  # of one entry, the most recent
NAME_LENGTH = 60
WAITING, QUEUED, RUNNING = PENDING = ("waiting", "queued", "running")


@dataclass(frozen=True)
class SeriesRow:
    checkpoint: str
    lineage: str  # the same for checkpoints that succeed one another, such as the steps of one training run
    status: str  # the verdict, or what there is in its place
    url: str = ""  # of its run
    attempt: int = 1
    mean_kl: float | None = None
    worst_sqnr_db: float | None = None
    waits_for: str = ""


@dataclass(frozen=True)
class Series:
    entry: str
    rows: Sequence[SeriesRow]
    left_out: int = 0  # older than SERIES_ROWS
    skipped: int = 0  # by `skip_existing`

    @property
    def key(self) -> str:
        return f"series-{model_key(self.entry)}"

    def latest(self) -> list[SeriesRow]:
        """Of each lineage, the last checkpoint whose run has ended, or else its last."""
        present = {row.checkpoint: row for row in self.rows}.values()  # an overwritten folder loses its old verdict
        rows = {row.lineage: row for row in present}
        rows |= {row.lineage: row for row in present if row.status not in PENDING}
        return [row for row in self.rows if rows[row.lineage] is row]


def series_page(series: Series) -> Page:
    blocks: list[Block] = [Heading(Name(series.entry)), Line(_totals(series))]
    if any(row.mean_kl is not None or row.worst_sqnr_db is not None for row in series.rows):
        points = [
            TrendPoint(row.checkpoint, Badge(row.status).tone, row.mean_kl, row.worst_sqnr_db) for row in series.rows
        ]
        blocks.append(Picture(trend_chart(points), "Measured against the source. Lower KL and higher SQNR are better."))
    if series.rows:
        blocks.append(_table(series.rows))
    blocks += [Line(Name(row.checkpoint), f"is waited for: {row.waits_for}.") for row in series.rows if row.waits_for]
    return Page(series.key, escape(f"{_counts(series.rows)}. {series.entry}"), to_markdown(blocks, SERIES_ROWS))


def board_page(watched: Sequence[tuple[Series, str]]) -> Page:
    """`watched` has each entry's series, with the address of its page."""
    blocks: list[Block] = []
    for series, url in watched:
        blocks += [Heading(Name(series.entry)), Line(_totals(series), Link("The series", url))]
        if series.rows:
            blocks.append(_table(series.latest()))
    latest = [row for series, _ in watched for row in series.latest()]
    markdown = to_markdown(blocks or [Line("Nothing is watched.")], SERIES_ROWS)
    return Page(BOARD_KEY, escape(f"Latest: {_counts(latest)}"), markdown)


def _counts(rows: Sequence[SeriesRow]) -> str:
    """Passes come last, because a card shows only the start."""
    counts = sorted(Counter(row.status for row in rows).items(), key=lambda item: (item[0] == "PASS", item[0]))
    return ", ".join(f"{count:,} {status}" for status, count in counts) or "No runs yet"


def _totals(series: Series) -> str:
    older = f" Not shown: {counted(series.left_out, 'older checkpoint')}." * bool(series.left_out)
    skipped = f" Skipped by skip_existing: {counted(series.skipped, 'checkpoint')}." * bool(series.skipped)
    return f"{_counts(series.rows)}.{older}{skipped}"


def _table(rows: Sequence[SeriesRow]) -> Table:
    def cells(row: SeriesRow) -> list[Inline]:
        return [
            Name(shortened(row.checkpoint, NAME_LENGTH)),
            Badge(row.status),
            Figure(figure(row.mean_kl, ".3g"), row.mean_kl),
            Figure(SQNR.format(row.worst_sqnr_db), row.worst_sqnr_db),
            row.url and Link("open" if row.attempt == 1 else f"attempt {row.attempt}", row.url),
        ]

    return Table(["checkpoint", "verdict", "mean KL", "worst SQNR, dB", "run"], [cells(row) for row in rows])
