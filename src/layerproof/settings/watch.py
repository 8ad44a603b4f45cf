"""The watch list: where new checkpoints appear, how each is validated, and what is validated every night."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, NonNegativeFloat, NonNegativeInt, model_validator

from layerproof.core.errors import UsageError
from layerproof.core.paths import expanded
from layerproof.settings.fields import CommaSeparated, Section
from layerproof.settings.loading import PROFILE_NAMES, PROFILES, load_settings, merged, parse, read_yaml
from layerproof.settings.targets import Target
from layerproof.settings.tree import Settings
from layerproof.sources import bucket_of, check_url
from layerproof.sources.model_card import AUTO

WATCH_LIST_VARIABLE = "LAYERPROOF_WATCH_LIST"


def _shaped(expression: str, what: str) -> AfterValidator:
    def check(name: str) -> str:
        if not re.fullmatch(expression, name):
            raise ValueError(f"'{name}' is not {what}")
        return name

    return AfterValidator(check)


def _model_name(name: str) -> str:
    try:
        check_url(name.replace("*", "x"))
    except UsageError as error:
        raise ValueError(str(error).removesuffix(".")) from None
    return name


def _folder(folder: Path | str) -> Path | str:
    if isinstance(folder, str) and (bucket := bucket_of(folder)):
        return bucket.SCHEME + _model_name(folder)[len(bucket.SCHEME) :].rstrip("/")
    return Path(folder)


ModelName = Annotated[str, AfterValidator(_model_name)]
OrgName = Annotated[str, _shaped(r"\w[\w.-]*", "the name of an organisation")]
RepoName = Annotated[str, _shaped(r"(\w[\w.-]*/)?\w[\w.-]*", "org/name. A branch goes in `revision`")]
HeadingMayBeEmpty = BeforeValidator(lambda entries: [] if entries is None else entries)


class WatchListEntry(Section):
    source: ModelName | None = None
    """The model that it was quantised from. A `*` stands for what the first `*` of `pattern` matched."""
    profile: str = "standard"
    """`quick`, `standard`, `nightly` or a YAML file of settings."""
    targets: Annotated[list[Target], CommaSeparated] = []
    """Where it will be served, as ENGINE:GPU[:tpN][:ep]."""
    settings: dict[str, Any] = {}
    """Any other settings, on top of the profile."""

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if "*" in (self.source or "") and "*" not in getattr(self, "pattern", ""):
            raise ValueError(f"the source '{self.source}' has a `*`, but its entry has no `pattern` with a `*`")
        for key in ("revision", "source"):
            if key in self.settings:
                raise ValueError(f"`{key}` does not belong under `settings`. Put it in the entry itself")
        return self

    def run_settings(self, wildcard: str = "") -> Settings:
        own: dict[str, Any] = {"targets": self.targets} if self.targets else {}
        if self.source:
            own["source"] = self.source.replace("*", wildcard)
        return load_settings(self.profile, merged(self.settings, own))

    def anchored(self, base: Path) -> Self:
        """With its paths made absolute, because runs start in a temporary folder."""
        profile = self.profile if self.profile.lower() in PROFILE_NAMES else _anchored(self.profile, base)
        source = _anchored(self.source, base) if self.source and self.source != AUTO else self.source
        settings = dict(self.settings)
        if isinstance(out := settings.get("out"), str):
            settings["out"] = str(base / expanded(out))
        if isinstance(quality := settings.get("quality"), dict) and isinstance(text := quality.get("text"), str):
            settings["quality"] = quality | {"text": str(base / expanded(text))}
        return self.model_copy(update={"profile": profile, "source": source, "settings": settings})


class Watched(WatchListEntry):
    skip_existing: bool = False
    """Leave alone the checkpoints that are there when the watcher first polls."""


class WatchedOnHub(Watched):
    revision: str = "main"
    """The branch or tag to follow."""


class WatchedRepo(WatchedOnHub):
    repo: RepoName
    """A model on the hub, as org/name."""

    def __str__(self) -> str:
        return f"{self.repo}@{self.revision}"


class WatchedMany(Watched):
    pattern: str = "*"
    """The names to follow, in any case. `*` stands for any text and `?` for any one character."""

    def wildcard(self, name: str) -> str | None:
        """What the pattern's first `*` matches in `name`, or None if `name` is not one to follow."""
        expression = re.escape(self.pattern).replace(r"\*", "(.*)").replace(r"\?", ".")
        match = re.fullmatch(expression, name, re.IGNORECASE)
        return None if match is None else next(iter(match.groups()), "")


class WatchedOrg(WatchedOnHub, WatchedMany):
    org: OrgName
    """An organisation or a user on the hub."""

    def __str__(self) -> str:
        return f"{self.org}/{self.pattern}@{self.revision}"


class WatchedFolder(WatchedMany):
    folder: Annotated[Path | str, AfterValidator(_folder)]
    """Where checkpoints are dropped: a path, or s3://bucket/prefix. `pattern` matches their paths below it."""
    depth: NonNegativeInt = 3
    """How many levels of folders below it are searched."""

    def __str__(self) -> str:
        return str(self.folder / self.pattern) if isinstance(self.folder, Path) else f"{self.folder}/{self.pattern}"

    def path_wildcard(self, path: Path | str) -> str | None:
        """`wildcard` for a folder's path or a prefix's URL, which may lie anywhere."""
        top, parts = _parts(self.folder), _parts(path)
        if parts[: len(top)] != top or len(parts) - len(top) > self.depth:
            return None
        return self.wildcard("/".join(parts[len(top) :]))

    def anchored(self, base: Path) -> Self:
        folder = base / expanded(self.folder) if isinstance(self.folder, Path) else self.folder
        return super().anchored(base).model_copy(update={"folder": folder})


WatchedEntry = WatchedRepo | WatchedOrg | WatchedFolder


class NightlyModel(WatchListEntry):
    model: ModelName
    """A hub model, at whatever its revision points to that night, a folder, or s3://bucket/prefix."""
    profile: str = "nightly"
    """`quick`, `standard`, `nightly` or a YAML file of settings."""
    cron: str = "0 2 * * *"
    """When it runs."""
    timezone: str = "UTC"
    """The zone in which `cron` is read, such as Europe/Paris."""

    def __str__(self) -> str:
        return self.model

    def anchored(self, base: Path) -> Self:
        return super().anchored(base).model_copy(update={"model": _anchored(self.model, base)})


class WatchList(Section):
    settle_seconds: NonNegativeFloat = 60
    """How long a checkpoint's weights and configs must stay unchanged before its run starts."""
    patience_seconds: NonNegativeFloat = 3600
    """How long one with absent or short files may stay unchanged before it is validated as it is."""
    repos: Annotated[list[WatchedRepo], HeadingMayBeEmpty] = []
    orgs: Annotated[list[WatchedOrg], HeadingMayBeEmpty] = []
    folders: Annotated[list[WatchedFolder], HeadingMayBeEmpty] = []
    nightly: Annotated[list[NightlyModel], HeadingMayBeEmpty] = []

    @property
    def watched(self) -> list[WatchedEntry]:
        """Of the entries that cover one checkpoint, the first decides."""
        return [*self.repos, *self.orgs, *self.folders]

    def covering(self, repo: str) -> list[WatchedRepo | WatchedOrg]:
        """The entries that follow some branch of a hub repo. The hub ignores case in names."""
        owner, _, name = repo.lower().partition("/")
        return [
            *(entry for entry in self.repos if entry.repo.lower() == repo.lower()),
            *(entry for entry in self.orgs if entry.org.lower() == owner and entry.wildcard(name) is not None),
        ]


def chosen_watch_list(file: str | Path | None) -> Path | None:
    """The list that an argument or else the environment names."""
    chosen = file or os.environ.get(WATCH_LIST_VARIABLE)
    return expanded(chosen).absolute() if chosen else None


def load_watch_list(file: str | Path | None = None) -> WatchList:
    """With none chosen, configs/watch.yaml. Every entry's settings are checked now, not when a checkpoint lands."""
    path = chosen_watch_list(file) or PROFILES / "watch.yaml"
    written = parse(WatchList, read_yaml(path), origin=str(path))
    groups = {name: [entry.anchored(path.parent) for entry in value] for name, value in written if type(value) is list}
    watch_list = written.model_copy(update=groups)
    for entry in [*watch_list.watched, *watch_list.nightly]:
        try:
            entry.run_settings()
        except UsageError as error:
            raise UsageError(f"In {path}, the entry for {entry}: {error}") from None
    return watch_list


def _parts(folder: Path | str) -> tuple[str, ...]:
    return folder.parts if isinstance(folder, Path) else tuple(folder.split("/"))


def _anchored(name: str, base: Path) -> str:
    """A name is a path if it is written as one or lies beside the list."""
    if "://" in name:
        return name
    is_path = name.startswith((".", "~", "/")) or (base / name).exists()
    return os.path.normpath(base / expanded(name)) if is_path else name
