"""The ways to name a hub repo: org/name, with @revision or without, and the URLs of its pages."""

import os
import re
from urllib.parse import unquote, urlsplit

from layerproof.checkpoint.selection import refuse_other_formats
from layerproof.core.errors import UsageError
from layerproof.sources.protocol import SECRET_IN_QUERY, SPELLINGS, Location

HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")

_NAME = r"\w(?:[\w.-]{0,94}\w)?"  # the hub's own rule for each half of a repo's id
_REPO = re.compile(rf"({_NAME}/{_NAME})(?:@(\S+))?/?", re.ASCII)


def parse(model: str) -> Location | None:
    if "://" in model:
        return _from_url(model)
    if model.partition("/")[0].lower() in HUB_HOSTS:
        return _from_url(f"https://{model}")
    return parse_repo(model)


def parse_repo(text: str) -> Location | None:
    match = _REPO.fullmatch(text)
    if match is None or "--" in match[1] or ".." in match[1]:
        return None
    return Location(match[1].removesuffix(".git"), match[2] and unquote(match[2]))


def _from_url(text: str) -> Location:
    """The messages leave the URL out, since people paste tokens into URLs."""
    try:
        url = urlsplit(text)
    except ValueError:
        raise UsageError(f"The model's URL is malformed. {SPELLINGS}") from None
    if url.scheme == "hf":
        path = url.netloc + url.path
    elif url.username or url.password or SECRET_IN_QUERY.search(text):
        raise UsageError("The model's URL holds credentials. Take them out, and put the token in HF_TOKEN.")
    else:
        path = _path_on_hub(url.scheme, url.netloc.lower(), url.path)
    parts = [part for part in path.split("/") if part]
    if parts[:1] == ["models"]:
        del parts[0]
    if parts[:1] in (["datasets"], ["spaces"], ["collections"]):
        raise UsageError(f"The URL leads to the hub's {parts[0]}, not to a model. {SPELLINGS}")
    end = 4 if "/".join(parts[1:3]).endswith("@refs/pr") else 2
    repo, inside = parse_repo("/".join(parts[:end])), parts[end:]
    if repo is None:
        raise UsageError(f"The URL names no org/name. {SPELLINGS}")
    if url.scheme == "hf" and inside:  # it goes straight on to a path within the repo
        inside = ["blob", "", *inside]
    revision = _revision_in(repo.id, inside)
    return Location(repo.id, repo.revision or revision)


def _path_on_hub(scheme: str, host: str, path: str) -> str:
    mirror = urlsplit(os.environ.get("HF_ENDPOINT", ""))
    if host and host == mirror.netloc.lower():
        return path.removeprefix(mirror.path.rstrip("/"))
    if scheme not in ("http", "https") or host not in HUB_HOSTS:
        raise UsageError(
            f"{scheme}://{host} is not the hub. Copy the model to a folder or to s3://bucket/prefix, "
            "or set HF_ENDPOINT to a mirror."
        )
    return path


def _revision_in(repo: str, parts: list[str]) -> str | None:
    """`parts` follow org/name in the address of one of the repo's pages."""
    match [unquote(part) for part in parts]:
        case ["tree" | "commit" | "commits", *revision]:
            return "/".join(revision) or None
        case ["blob" | "resolve" | "raw", *revision, file] if "." in file and revision[:-1] in ([], ["refs", "pr"]):
            refuse_other_formats(f"{repo}/{file}", [file])
            return "/".join(revision) or None
        case ["discussions", number, *_] if number.isdecimal():
            return f"refs/pr/{number}"
        case [] | ["discussions" | "settings"]:
            return None
    raise UsageError(f"The URL leads inside {repo}, but only a model at a repo's top level is read. {SPELLINGS}")
