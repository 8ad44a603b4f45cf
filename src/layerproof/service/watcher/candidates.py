"""The checkpoints that an entry of the watch list stands for at the moment."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from layerproof.checkpoint.description import CONFIG, INDEX
from layerproof.checkpoint.selection import NAMED_TEMPLATES, WEIGHTS
from layerproof.core.errors import CannotRunError
from layerproof.settings.watch import WatchedEntry, WatchedFolder, WatchedOrg, WatchedRepo, WatchList
from layerproof.sources import bucket_of, canonical_id, source_of
from layerproof.sources.hub.client import list_models
from layerproof.sources.protocol import Bucket, Location, RemoteFile

# Trainers write a checkpoint under such a name, and rename it when it is whole.
STAGING_PREFIXES, STAGING_SUFFIXES = (".", "tmp-", "tmp_"), (".tmp", "-tmp", "_tmp", ".partial", ".incomplete")


@dataclass(frozen=True)
class Candidate:
    location: Location
    wildcard: str = ""  # what the `*` of the entry's pattern matched
    commit: str = ""  # its revision, where the entry's listing has already told it

    @property
    def key(self) -> str:
        """Its name in the watcher's state."""
        id, revision = canonical_id(self.location.id), self.location.revision
        return id if revision is None else f"{id}@{revision}"

    def stamp(self) -> str:
        """Empty if only a snapshot can tell whether anything has changed."""
        return self.commit or source_of(self.location.id).stamp(self.location)


def candidates(entry: WatchedEntry, watch_list: WatchList, repo: str | None = None) -> list[Candidate]:
    """Less those that an earlier entry covers. `repo` stands in for an organisation's listing."""
    if isinstance(entry, WatchedFolder):
        earlier = watch_list.folders[: watch_list.folders.index(entry)]
        if isinstance(entry.folder, str) and (bucket := bucket_of(entry.folder)):
            return _in_bucket(bucket, entry.folder, entry, earlier)
        return _in_folder(Path(entry.folder), entry, earlier)
    if isinstance(entry, WatchedRepo):
        found = [Candidate(Location(entry.repo, entry.revision))]
    else:
        found = _in_org(entry, {repo: ""} if repo else list_models(entry.org))
    return [
        candidate
        for candidate in found
        if entry == next(e for e in watch_list.covering(candidate.location.id) if e.revision == entry.revision)
    ]


def step_order(name: str) -> list[str | int]:
    """A sort key that puts `step-9` before `step-10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,99})", name.lower()))]


def _in_org(entry: WatchedOrg, commits: dict[str, str]) -> list[Candidate]:
    return [
        Candidate(Location(repo, entry.revision), wildcard, commit if entry.revision == "main" else "")
        for repo, commit in commits.items()
        if (wildcard := entry.wildcard(repo.partition("/")[2])) is not None
    ]


def _in_folder(top: Path, entry: WatchedFolder, earlier: list[WatchedFolder]) -> list[Candidate]:
    if not top.is_dir():
        raise CannotRunError(f"{top} is not a folder on this worker. Is it mounted?")
    found: dict[Path, Candidate] = {}  # by real path, so that a `latest` link is no second checkpoint
    for folder in sorted(_checkpoints_under(top, entry.depth), key=Path.is_symlink):
        if (wildcard := _wildcard(folder, entry, earlier)) is not None:
            real = folder.resolve()
            found.setdefault(real, Candidate(Location(str(real)), wildcard))
    return list(found.values())


def _in_bucket(bucket: Bucket, top: str, entry: WatchedFolder, earlier: list[WatchedFolder]) -> list[Candidate]:
    """One listing finds the checkpoints and their revisions, so an unchanged one costs no request of its own."""
    folders: dict[tuple[str, ...], dict[str, RemoteFile]] = defaultdict(dict)
    with_weights_below: set[tuple[str, ...]] = set()  # their index may name those, and only a snapshot reads it
    for path, file in bucket.walk(top):
        *parts, name = path.split("/")
        if parts and NAMED_TEMPLATES.fullmatch(f"{parts[-1]}/{name}"):  # a file of the folder above
            name = f"{parts.pop()}/{name}"
        if len(parts) <= entry.depth and not any(map(_is_staging, parts)):
            folders[tuple(parts)][name] = file
        if name.endswith(WEIGHTS):
            with_weights_below.update(tuple(parts[:length]) for length in range(len(parts)))
    found, checkpoints = [], set[tuple[str, ...]]()
    for folder, files in sorted(folders.items()):
        if _is_checkpoint(files, inside_one=any(folder[:length] in checkpoints for length in range(len(folder)))):
            checkpoints.add(folder)
            url = "/".join((top, *folder))
            if (wildcard := _wildcard(url, entry, earlier)) is not None:
                revision = "" if INDEX in files and folder in with_weights_below else bucket.revision_of(files)
                found.append(Candidate(Location(url), wildcard, revision))
    return found


def _wildcard(folder: Path | str, entry: WatchedFolder, earlier: list[WatchedFolder]) -> str | None:
    return entry.path_wildcard(folder) if all(other.path_wildcard(folder) is None for other in earlier) else None


def _is_checkpoint(names: Collection[str], *, inside_one: bool) -> bool:
    """Weights with no config, inside a checkpoint, are a part of it."""
    has_weights = INDEX in names or any(name.endswith(WEIGHTS) for name in names)
    return has_weights and (CONFIG in names or not inside_one)


def _checkpoints_under(folder: Path, depth: int, *, inside_one: bool = False) -> Iterator[Path]:
    with os.scandir(folder) as listing:
        children = sorted((child for child in listing if not _is_staging(child.name)), key=lambda child: child.name)
    if is_one := _is_checkpoint({child.name for child in children}, inside_one=inside_one):
        yield folder
    for child in children if depth else ():
        try:
            if child.is_dir():
                yield from _checkpoints_under(Path(child), depth - 1, inside_one=inside_one or is_one)
        except FileNotFoundError:  # trainers delete old steps as they go
            continue
        except OSError:
            if child.name != "lost+found":
                yield Path(child)  # it may be one: polling it reports the cause, and stops no other


def _is_staging(name: str) -> bool:
    return name.startswith(STAGING_PREFIXES) or name.endswith(STAGING_SUFFIXES)
