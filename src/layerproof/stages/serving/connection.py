"""HTTP to the server. The key goes to that one address, and into no message."""

import ipaddress
import json
import os
import re
import time
from typing import Any, Self
from urllib.parse import urlsplit

import httpx

from layerproof.core.errors import CannotRunError, TransientError, UsageError

KEY_VARIABLE = "LAYERPROOF_ENDPOINT_KEY"
CONNECT_SECONDS = 10.0
MAX_REPLY_BYTES = 2**29  # the top 20 at each of 131,072 tokens take 200 MB
QUOTED_CHARACTERS = 300
_BUSY = (429, 502, 503, 504)


class ReplyError(CannotRunError):
    """The server answered a request with an error."""

    def __init__(self, message: str, words: str = "") -> None:
        super().__init__(message)
        self.words = words  # the server's own


def endpoint_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{KEY_VARIABLE} holds a character that an HTTP header cannot carry.")
    return key


def quoted(text: str, most: int = QUOTED_CHARACTERS) -> str:
    """A server's text, fit for a message: on one line, cut short, and without the key, which some servers echo."""
    if key := endpoint_key():
        text = re.sub("".join(map(_spellings, key)), "[key]", text)
    return " ".join(text.split())[:most]


def _spellings(character: str) -> str:
    """A pattern for it as it is, and as JSON, Python, a URL or HTML may escape it."""
    return character if character.isalnum() else rf"(?:\\+u00\w\w|%\w\w|&#?\w+;|\\{{0,3}}{re.escape(character)})"


def is_this_machine(host: str) -> bool:
    """0.0.0.0 is too, and is the address that vLLM prints when it starts."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified


class Connection:
    def __init__(self, url: str, timeout_seconds: float) -> None:
        key = endpoint_key()
        self.url, self._seconds = url, timeout_seconds
        self._http = httpx.Client(
            base_url=url,
            # vLLM closes an idle connection after 5 seconds, just when httpx may still send on it. So none is reused.
            headers={"Connection": "close"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=httpx.Timeout(timeout_seconds, connect=min(CONNECT_SECONDS, timeout_seconds)),
            follow_redirects=False,
            # Given a transport, httpx takes no proxy from the environment. It still takes SSL_CERT_FILE.
            transport=httpx.HTTPTransport() if is_this_machine(urlsplit(url).hostname or "") else None,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def json(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """POSTs a body, or else GETs."""
        text = self.text(path, body)
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise ReplyError(f"{self.url}{path} does not answer in JSON: {quoted(text, 80)}") from None

    def text(self, path: str, body: dict[str, Any] | None = None) -> str:
        try:
            response, text = self._exchange(path, body)
        except (httpx.ReadTimeout, httpx.WriteTimeout, TimeoutError):
            late = f"{self.url}{path} did not answer within {self._seconds:g} s"
            raise CannotRunError(f"{late}; raise serving.timeout_seconds, or lower serving.tokens") from None
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise TransientError(f"no server answers at {self.url} ({quoted(str(error))}); start it first") from None
        except httpx.HTTPError as error:
            raise TransientError(f"{self.url}{path} broke off ({quoted(str(error))}); see the server's log") from None
        if not response.is_success:
            raise self._refusal(path, response, text)
        return text

    def _exchange(self, path: str, body: dict[str, Any] | None) -> tuple[httpx.Response, str]:
        deadline, content = time.monotonic() + self._seconds, bytearray()
        with self._http.stream("GET" if body is None else "POST", path, json=body) as response:
            for chunk in response.iter_bytes():
                content += chunk
                if time.monotonic() > deadline:  # httpx times each read, and not the whole
                    raise TimeoutError
                if len(content) > MAX_REPLY_BYTES:
                    raise CannotRunError(
                        f"{self.url}{path} answers over {MAX_REPLY_BYTES:,} bytes; lower serving.tokens"
                    )
        return response, content.decode(errors="replace")

    def _refusal(self, path: str, response: httpx.Response, text: str) -> CannotRunError:
        status, where = response.status_code, f"{self.url}{path}"
        if response.is_redirect:
            return ReplyError(f"{where} redirects (HTTP {status}), which is not followed; give the server's own URL")
        if status in (401, 403):
            cure = f"refuses the key in {KEY_VARIABLE}" if endpoint_key() else f"wants a key; set {KEY_VARIABLE}"
            return ReplyError(f"{where} answers HTTP {status}: the server {cure}")
        words = quoted(_message_in(text))
        message = f"{where} answers HTTP {status}: {words}"
        return TransientError(message) if status in _BUSY else ReplyError(message, words)


def _message_in(text: str) -> str:
    try:
        error = json.loads(text)
    except (ValueError, RecursionError):
        return text
    match error:
        case {"error": {"message": str(words)}} | {"message": str(words)} | {"detail": str(words)}:
            return words
    return text
