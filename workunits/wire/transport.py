"""The gateway to HTTP. Every request of the protocol may be repeated, so every one is retried."""

import email.utils
import hashlib
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
import tenacity
from pydantic import BaseModel, ValidationError

from workunits.errors import InputError, MlcrunchError
from workunits.files import publish, sha256_of
from workunits.wire.messages import HASH_HEADER

_TIMEOUT_SECONDS = (10, 120)  # to connect, and between bytes
_MAX_BACKOFF_SECONDS = 30
_MAX_RETRY_AFTER_SECONDS = 3600
_CHUNK_BYTES = 1 << 16
_CORRUPT_TRIES = 3

T = TypeVar("T")
ReplyT = TypeVar("ReplyT", bound=BaseModel)


class UnavailableError(MlcrunchError):
    """The server can't be reached, or can't answer now. The same request may work later."""

    def __init__(self, message: str, retry_after_seconds: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


class RefusedError(InputError):
    """The server understood, and said no. Repeating the request would not help."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class CorruptError(MlcrunchError):
    """A download keeps arriving with the wrong hash."""


class Transport:
    """A connection to one server, for one thread."""

    def __init__(
        self,
        url: str,
        token: str = "",
        *,
        patience_seconds: float = 20.0,
        on_retry: Callable[[str], None] = lambda problem: None,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self.url = check_url(url)
        self._session = requests.Session()
        # A proxy named in the environment can't reach this machine's loopback.
        self._session.trust_env = urlsplit(url).hostname not in ("127.0.0.1", "localhost", "::1")
        self._session.auth = _Bearer(token)
        self._retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(UnavailableError),
            stop=tenacity.stop_before_delay(patience_seconds),
            wait=_backoff,
            before_sleep=lambda state: on_retry(str(_failure(state))),
            sleep=sleep,
            reraise=True,
        )

    def close(self) -> None:
        self._session.close()

    def call(
        self,
        method: str,
        path: str,
        reply: type[ReplyT],
        body: BaseModel | None = None,
        query: Mapping[str, Any] | None = None,
    ) -> ReplyT:
        return self._retry(lambda: self._parse(self._send(method, path, body, params=query), reply))

    def poll(self, path: str, reply: type[ReplyT], body: BaseModel) -> ReplyT | float:
        """PUT a request that may find nothing: the reply, or the seconds to wait."""

        def attempt() -> ReplyT | float:
            response = self._send("PUT", path, body)
            empty = response.status_code == 204
            return _retry_after(response) if empty else self._parse(response, reply)

        return self._retry(attempt)

    def fetch(self, path: str) -> bytes:
        """A small file, checked against the hash that comes with it."""
        for _ in range(_CORRUPT_TRIES):
            response = self._retry(lambda: self._send("GET", path))
            if hashlib.sha256(response.content).hexdigest() == response.headers.get(HASH_HEADER):
                return response.content
        raise CorruptError(f"{self.url}{path} keeps arriving damaged.")

    def download(self, sha256: str, target: Path) -> None:
        """Fetch a blob. What has arrived is kept beside the target, so that a new try goes on."""
        partial = target.with_name(f"{target.name}.partial")
        for _ in range(_CORRUPT_TRIES):
            self._retry(lambda: self._append(f"/v1/blobs/{sha256}", partial))
            if sha256_of(partial) == sha256:
                publish(partial, target)
                return
            partial.unlink()
        raise CorruptError(f"Blob {sha256} keeps arriving damaged from {self.url}.")

    def upload(self, source: Path, query: Mapping[str, str] | None = None) -> str:
        """Send a file as a blob, and return its hash."""
        sha256 = sha256_of(source)

        def attempt() -> None:
            with source.open("rb") as file:
                self._send("PUT", f"/v1/blobs/{sha256}", data=file, params=query)

        self._retry(attempt)
        return sha256

    def _append(self, path: str, partial: Path) -> None:
        have = partial.stat().st_size if partial.exists() else 0
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
        try:
            response = self._send("GET", path, headers=headers, stream=True)
        except RefusedError as refusal:
            if refusal.status == 416:  # It is all here; the hash will tell whether it is right.
                return
            raise
        with response, partial.open("ab" if response.status_code == 206 else "wb") as file:
            for chunk in response.iter_content(_CHUNK_BYTES):
                file.write(chunk)

    def _retry(self, attempt: Callable[[], T]) -> T:
        def translated() -> T:
            try:
                return attempt()
            except requests.RequestException as error:
                raise UnavailableError(f"{self.url} can't be reached: {_cause(error)}.") from None

        return self._retrying(translated)

    def _send(
        self, method: str, path: str, body: BaseModel | None = None, **options: Any
    ) -> requests.Response:
        if body is not None:
            options["json"] = body.model_dump(mode="json", exclude_defaults=True)
        response = self._session.request(
            method, self.url + path, timeout=_TIMEOUT_SECONDS, **options
        )
        if response.status_code in (408, 429) or response.status_code >= 500:
            problem = f"{self.url} can't answer now: {_detail(response)}"
            raise UnavailableError(problem, _retry_after(response))
        if response.status_code >= 400:
            raise RefusedError(response.status_code, _detail(response))
        return response

    def _parse(self, response: requests.Response, reply: type[ReplyT]) -> ReplyT:
        try:
            return reply.model_validate_json(response.content)
        except ValidationError:
            raise UnavailableError(f"{self.url} did not answer as a mlcrunch server.") from None


class _Bearer(requests.auth.AuthBase):
    """As `auth`, a token overrides .netrc, and is dropped on a redirect to another host."""

    def __init__(self, token: str) -> None:
        self._token = token.strip()
        if not (self._token.isascii() and self._token.isprintable()):
            raise InputError("The token holds characters that no token has. Copy it again.")

    def __call__(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._token:
            request.headers["Authorization"] = f"Bearer {self._token}"
        return request


def check_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound:
        raise InputError(f"'{url}' is not a server's address. Write it as http://HOST:PORT.")
    return url.rstrip("/")


def _failure(state: tenacity.RetryCallState) -> UnavailableError:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, UnavailableError)
    return error


def _backoff(state: tenacity.RetryCallState) -> float:
    """Jitter comes on top of `Retry-After`, so that hosts told alike don't return together."""
    jitter = tenacity.wait_random_exponential(multiplier=0.25, max=_MAX_BACKOFF_SECONDS)
    return _failure(state).retry_after_seconds + jitter(state)


def _retry_after(response: requests.Response) -> float:
    given = response.headers.get("Retry-After", "0")
    try:
        seconds = float(given)
    except ValueError:
        date = email.utils.parsedate_tz(given)
        seconds = email.utils.mktime_tz(date) - time.time() if date else 0.0
    return 0.0 if math.isnan(seconds) else min(max(seconds, 0.0), _MAX_RETRY_AFTER_SECONDS)


def _detail(response: requests.Response) -> str:
    try:
        return str(response.json()["detail"])
    except (ValueError, KeyError, TypeError):
        return f"{response.url} answered {response.status_code} {response.reason}."


def _cause(error: BaseException) -> str:
    """The innermost error's words, without the layers that requests wraps around them."""
    while (inner := error.__cause__ or error.__context__) is not None:
        error = inner
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
