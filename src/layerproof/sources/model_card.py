"""The `base_model` of a model card, which `--source auto` stands for. A card is as untrusted as its checkpoint."""

import re

import yaml

from layerproof.core.errors import UsageError
from layerproof.io.files import Files, LocalFiles
from layerproof.sources import canonical_id, remote_of
from layerproof.sources.hub.urls import parse_repo
from layerproof.sources.protocol import MODEL_CARD, Location, Origin, RemoteFiles

AUTO = "auto"
MAX_METADATA_BYTES = 2**18  # a card with a leaderboard's results in its metadata has about 100 kB

_METADATA = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---[ \t]*\r?$", re.DOTALL | re.MULTILINE)


def card_of(origin: Origin) -> Files:
    """Files among which is the pinned model's card, if it has one. A download leaves the card out."""
    if origin.folder is not None:
        return LocalFiles(origin.folder)
    remote = remote_of(origin)
    if not remote.is_offline():
        card = {MODEL_CARD: origin.card} if origin.card else {}
        return RemoteFiles(origin.model_copy(update={"files": card}), remote.stream)
    if cached := remote.cached_file(origin, MODEL_CARD):
        return LocalFiles(cached.parent)
    raise _refusal(origin.id, "cannot be read offline")


def base_model(model: str, files: Files) -> Location:
    """The one hub repo that the card names. It is never taken for a folder, even if one has that name."""
    metadata = _metadata(model, files)
    names = list(dict.fromkeys(metadata.get("base_model", ())))
    if not names:
        raise _refusal(model, "names no base_model")
    if len(names) > 1:
        raise _refusal(model, f"names {len(names)} base models, such as {names[0][:200]!r} and {names[1][:200]!r}")
    repo = parse_repo(names[0])
    if repo is None or repo.revision is not None:
        raise _refusal(model, "has a base_model that is not the org/name of a hub repo")
    if canonical_id(repo.id) == canonical_id(model):
        raise _refusal(model, "names the model itself as its base_model")
    for relation in {"adapter", "finetune", "merge"}.intersection(metadata.get("base_model_relation", ())):
        raise _refusal(model, f"gives its relation to {repo.id} as {relation}, not quantized")
    return repo


def _metadata(model: str, files: Files) -> dict[str, list[str]]:
    """The strings under each key. Nothing is built from the YAML, whose merge keys can explode."""
    if MODEL_CARD not in files.sizes:
        raise _refusal(model, f"is missing: there is no {MODEL_CARD}")
    try:
        text = files.read(MODEL_CARD, 0, MAX_METADATA_BYTES).decode("utf-8-sig", errors="replace")
        root = yaml.compose(match[1], yaml.SafeLoader) if (match := _METADATA.match(text)) else None
    except OSError as error:
        raise _refusal(model, f"cannot be read ({error.strerror})") from None
    except (yaml.YAMLError, RecursionError):
        raise _refusal(model, "has metadata that is not valid YAML") from None
    if root is None and text.startswith("---") and files.sizes[MODEL_CARD] > MAX_METADATA_BYTES:
        raise _refusal(model, f"has more than {MAX_METADATA_BYTES:,} bytes of metadata")
    entries = root.value if isinstance(root, yaml.MappingNode) else []
    nodes = {key.value: value for key, value in entries if isinstance(key, yaml.ScalarNode)}
    return {key: _strings(nodes[key]) for key in ("base_model", "base_model_relation") if key in nodes}


def _strings(node: yaml.Node) -> list[str]:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    return [item.value for item in items if isinstance(item, yaml.ScalarNode) and not item.tag.endswith(":null")]


def _refusal(model: str, why: str) -> UsageError:
    return UsageError(f"The model card of {model} {why}. In place of `auto`, name the model that was quantised.")
