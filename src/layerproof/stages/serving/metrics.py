"""The serving stage's figures. KL divergences are means in nats, from our fp32 pass."""

from layerproof.core.records import FiniteOrNull, Metrics, Record, Text


class BandMetrics(Record):
    name: str
    tokens: int
    kl: FiniteOrNull
    floor: FiniteOrNull
    limit: FiniteOrNull


class Replayed(Record):
    hypothesis: Text
    share_seen: FiniteOrNull  # in the server's answers, of what it changes in ours
    kept: bool


class ServingMetrics(Metrics, frozen=True):
    server: Text | None = None
    model: Text | None = None  # the server's name for it
    served_with: str | None = None  # the rest are there once it has scored a text
    tokens: int | None = None
    context: int | None = None
    mean_kl: FiniteOrNull | None = None
    floor_kl: FiniteOrNull | None = None
    limit_kl: FiniteOrNull | None = None
    smallest_visible_kl: FiniteOrNull | None = None  # that a fault must add to be seen
    passes: int | None = None  # of ours, over the weights
    bands: list[BandMetrics] = []
    replayed: list[Replayed] = []
