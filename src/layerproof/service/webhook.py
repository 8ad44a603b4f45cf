"""Receives the hub's webhooks. A delivery only starts a watch run: nothing in it reaches a validation."""

import asyncio
import hashlib
import hmac
import logging
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from layerproof.core.errors import LayerproofError
from layerproof.service.client import retry_while_busy
from layerproof.service.launch import start_watch
from layerproof.settings.watch import RepoName, load_watch_list

log = logging.getLogger(__name__)

SECRET_HEADER = "X-Webhook-Secret"
MAX_BODY_BYTES = 256 * 1024  # a delivery about a commit is about 1 KB, and one about a comment holds its text
BODY_SECONDS = 10.0


class Repo(BaseModel):
    type: str
    name: RepoName


class Ref(BaseModel):
    ref: str
    commit: Annotated[str, Field(pattern=r"^\w{1,64}$")] | None = Field(default=None, alias="newSha")  # None: deleted


class Delivery(BaseModel):
    repo: Repo
    refs: list[Ref] | None = Field(default=None, alias="updatedRefs")


def receiver(secret: str, watch_list: Path | None) -> Starlette:
    async def receive(request: Request) -> JSONResponse:
        if not _is_secret(request.headers.get(SECRET_HEADER, "").encode("latin-1"), secret.encode()):
            raise HTTPException(401, f"The {SECRET_HEADER} header is absent or wrong.")
        try:
            delivery = Delivery.model_validate_json(await _bounded_body(request))
        except ValidationError:
            raise HTTPException(400, "The body is not a webhook of the hub.") from None
        try:
            return await run_in_threadpool(_answer, delivery, watch_list)
        except LayerproofError as error:
            log.error("A webhook for %s was not acted on: %s", delivery.repo.name, error)
            raise HTTPException(503, "No run could be started. The receiver's log says why.") from None

    return Starlette(routes=[Route("/", receive, methods=["POST"])])


def _is_secret(given: bytes, secret: bytes) -> bool:
    """Digests are compared, so that not even the secret's length shows in the time taken."""
    return hmac.compare_digest(hashlib.sha256(given).digest(), hashlib.sha256(secret).digest())


async def _bounded_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BODY_BYTES:
                    raise HTTPException(413, f"The body is over {MAX_BODY_BYTES:,} bytes.", {"Connection": "close"})
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, "The body did not arrive in time.", {"Connection": "close"}) from None
    return bytes(body)


def _answer(delivery: Delivery, watch_list: Path | None) -> JSONResponse:
    """What is ignored still gets 200: a webhook on a whole organisation sends plenty, and none of it is a failure."""
    repo = delivery.repo
    entries = load_watch_list(watch_list).covering(repo.name) if repo.type == "model" else []
    if not entries:
        return JSONResponse({"ignored": "This repo is not watched."})
    followed = {f"refs/{kind}/{entry.revision}" for entry in entries for kind in ("heads", "tags")}
    updates = [f"{ref.ref}={ref.commit}" for ref in delivery.refs or () if ref.ref in followed and ref.commit]
    if not updates:
        return JSONResponse({"ignored": "No watched branch has a new commit."})
    run = str(retry_while_busy(lambda client: start_watch(client, repo.name, updates[0])).id)
    log.info("%s has a new commit: watch run %s", repo.name, run)
    return JSONResponse({"watch_run": run}, status_code=202)
