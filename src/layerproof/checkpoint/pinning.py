"""From a location to the very files that it means today, or to a refusal that says why there are none."""

import contextlib
import os
from pathlib import Path
from urllib.parse import quote

from layerproof.checkpoint.downloaded import download_folder, read_origin
from layerproof.checkpoint.files import Files, LocalFiles, read_json
from layerproof.checkpoint.location import Location
from layerproof.checkpoint.model import CONFIG, INDEX
from layerproof.checkpoint.origin import COMMIT, Origin
from layerproof.checkpoint.selection import WEIGHTS, companions, require_weights, weight_files
from layerproof.errors import UsageError
from layerproof.home import area, write_atomically


def pin(location: Location, *, code: bool) -> Origin:
    """With `code`, a repo's Python files are among those to download."""
    if location.is_local:
        return _in_place(Path(location.id), location.id)
    # The hub's client takes a third of a second to import, which a folder need not wait for.
    from huggingface_hub import constants

    from layerproof.checkpoint import hub

    if constants.is_offline_mode():
        return _offline(location, code=code)
    origin = hub.list_revision(location.id, location.revision)
    require_weights(origin.id, origin.files, INDEX)
    with contextlib.suppress(OSError, UsageError):  # `inspect` works without a writable home
        if location.revision != origin.revision:
            _ref(location).parent.mkdir(exist_ok=True)
            write_atomically(_ref(location), origin.revision)
    files = hub.HubFiles(origin)
    wanted = {INDEX, *companions(files.sizes, code=code), *weight_files(files.sizes, _indexed(files))}
    return origin.model_copy(update={"files": {name: file for name, file in origin.files.items() if name in wanted}})


def _in_place(folder: Path, id: str, revision: str = "") -> Origin:
    try:
        broken = [path for path in folder.iterdir() if path.name.endswith(WEIGHTS) and not path.exists()]
        names = LocalFiles(folder).sizes
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or folder}: {error.strerror}.") from None
    if broken and not any(name == INDEX or name.endswith(WEIGHTS) for name in names):
        raise UsageError(f"{broken[0]} is a link to a file that is gone. Copy or download the checkpoint again.")
    require_weights(id, names, INDEX)
    for name in (*weight_files(names, ()), *companions(names)):
        if not os.access(folder / name, os.R_OK):
            raise UsageError(f"Cannot read {folder / name}: Permission denied. Make it readable for this user.")
    return Origin(id=id, revision=revision, folder=folder)


def _indexed(files: Files) -> set[str]:
    """The files that the index names. It can be 30 MB, so it is read only where it decides something."""
    all_weights = [name for name in files.sizes if name.endswith(WEIGHTS)]
    if INDEX in files.sizes and weight_files(all_weights, ()) != all_weights:
        with contextlib.suppress(ValueError):  # the structure stage reports a bad index
            if isinstance(index := read_json(files, INDEX).get("weight_map"), dict):
                return {file for file in index.values() if isinstance(file, str)}
    return set()


def _offline(location: Location, *, code: bool) -> Origin:
    """What the revision meant when it was last downloaded, by layerproof or else into the hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    commit = location.revision or ""
    with contextlib.suppress(OSError):
        commit = _ref(location).read_text()
    if COMMIT.fullmatch(commit) and (origin := read_origin(download_folder(location.id, commit))):
        files = {name: file for name, file in origin.files.items() if code or not name.endswith(".py")}
        return origin.model_copy(update={"files": files})
    if isinstance(config := try_to_load_from_cache(location.id, CONFIG, revision=location.revision), str):
        snapshot = Path(config).parent
        return _in_place(snapshot, location.id, snapshot.name)
    raise UsageError(
        f"{location.id} is not a folder here, was never downloaded, and HF_HUB_OFFLINE is set. "
        "Unset it, or give a folder."
    )


def _ref(location: Location) -> Path:
    return area("downloads") / ".refs" / quote(f"{location.id}@{location.revision or 'main'}", safe="")
