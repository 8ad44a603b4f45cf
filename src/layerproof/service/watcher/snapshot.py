"""A checkpoint at one moment: enough to tell whether it is a new one, and whether all of it has arrived."""

import json
from dataclasses import dataclass

from layerproof.checkpoint.description import INDEX
from layerproof.checkpoint.opening import open_checkpoint
from layerproof.checkpoint.selection import NAMED_TEMPLATES, WEIGHTS, companions, weight_files
from layerproof.core.errors import LayerproofError
from layerproof.io.files import Files
from layerproof.sources import locate, source_of
from layerproof.sources.model_card import AUTO, base_model
from layerproof.sources.protocol import Listing, Location, json_digest


@dataclass(frozen=True)
class Snapshot:
    listing: Listing
    fingerprint: str  # of the weights, the configs, the tokenizer and the code, and of no other file
    templates: str  # the same of the named chat templates, which stored fingerprints do not cover; empty if none

    @property
    def model(self) -> str:
        """As a run is given it: pinned, so that a later push cannot take its place in the queue."""
        return f"{self.listing.id}@{self.listing.revision}" if self.listing.revision else self.listing.id

    @property
    def has_weights(self) -> bool:
        return INDEX in self.listing.files.sizes or bool(weight_files(self.listing.files.sizes, ()))

    def why_incomplete(self) -> str | None:
        """The first sign that an upload or a copy is not over. Reads every header."""
        for name in self.listing.temporary_files():
            return f"{name} is being written"
        damage = open_checkpoint(self.listing.files, self.listing.id, self.listing.revision).damage
        return f"{damage[0].file} {damage[0].detail}" if damage else None


def take_snapshot(location: Location) -> Snapshot:
    listing = source_of(location.id).list_files(location)
    own = {name: listing.version(name) for name in _checkpoint_files(listing.files)}
    templates = {name: listing.version(name) for name in filter(NAMED_TEMPLATES.fullmatch, listing.files.sizes)}
    return Snapshot(listing, json_digest(own), json_digest(templates) if templates else "")


def source_snapshot(source: str, model: Snapshot) -> Snapshot:
    """Of the `--source` of a model."""
    return take_snapshot(base_model(model.listing.id, model.listing.files) if source == AUTO else locate(source))


def why_absent(source: str, model: Snapshot) -> str | None:
    """None if all of a model's `--source` has arrived."""
    try:
        snapshot = source_snapshot(source, model)
        return snapshot.why_incomplete() if snapshot.has_weights else "it holds no safetensors weights"
    except (LayerproofError, OSError) as error:
        return str(error)


def _checkpoint_files(files: Files) -> list[str]:
    """Weights in a subfolder count only if the index names them: a trainer keeps its earlier steps there."""
    indexed = nested = [name for name in files.sizes if "/" in name and name.endswith(WEIGHTS)]
    has_index = INDEX in files.sizes
    if nested:
        index = files.read(INDEX, 0, files.sizes[INDEX]) if has_index else b""
        indexed = [name for name in nested if json.dumps(name).encode() in index]
    return [*weight_files(files.sizes, indexed), *companions(files.sizes, code=True), *([INDEX] if has_index else [])]
