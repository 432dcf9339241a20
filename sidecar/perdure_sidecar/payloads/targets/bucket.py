"""What S3, Cloud Storage and Azure share: deadlines, and errors that are safe to show."""

import asyncio
import io
import re
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import SplitResult, urlsplit

import obstore
from obstore.exceptions import BaseError

from perdure.instants import SECOND
from perdure_sidecar.payloads.protocol import Blob, BlobUnavailable
from perdure_sidecar.payloads.targets.keys import check_key, check_prefix, is_key, missing
from perdure_sidecar.stores.metadata import Metadata

if TYPE_CHECKING:
    from obstore import Attributes
    from obstore.store import ClientConfig, ObjectStore, RetryConfig

T = TypeVar("T")

TIMEOUT_SECONDS = 10.0
"""How long an endpoint may stay silent."""
SLOWEST_BYTES_PER_SECOND = 32 * 1024
READ_BYTES = 64 * 1024
PAGE = 1000

DRIVER_ERRORS = (BaseError, OSError, ValueError)

_CODE = re.compile(r"<Code>([A-Za-z]{1,60})</Code>")
_STATUS = re.compile(r"status code: ([1-5][0-9][0-9])")
# Of a failed delete on Azure, the driver passes on only the sentence.
_NO_BUCKET = re.compile(r"<Code>(NoSuchBucket|ContainerNotFound)<|container does not exist")


class BucketTarget:
    """The `Target` for an S3 or Cloud Storage bucket, or an Azure container.

    Deadlines grow with a blob's size. Errors name the bucket by `where`, and never quote the
    driver, whose messages can hold credentials.
    """

    def __init__(
        self, store: "ObjectStore", where: str, attributes: "Attributes | None" = None
    ) -> None:
        self.store = store
        self._where = where
        self._attributes = attributes

    async def put(self, key: str, data: bytes) -> None:
        check_key(key)
        # One request: the parts of an interrupted multipart upload are billed and never listed.
        with self._reported():
            upload = asyncio.ensure_future(
                obstore.put_async(
                    self.store, key, data, attributes=self._attributes, use_multipart=False
                )
            )
            try:
                async with asyncio.timeout(_allowance(len(data))):
                    while not (await asyncio.wait([upload], timeout=TIMEOUT_SECONDS * 0.2))[0]:
                        await self._check_alive(key, upload)
                upload.result()
            finally:
                _abandon(upload)

    async def get(self, key: str) -> bytes:
        check_key(key)
        with self._reported(reading=key):
            response = await _promptly(obstore.get_async(self.store, key))
            data = io.BytesIO()
            async with asyncio.timeout(_allowance(response.meta["size"])):
                chunks = response.stream(READ_BYTES)
                while (chunk := await _promptly(anext(chunks, None))) is not None:
                    data.write(chunk)
            return data.getvalue()

    async def delete(self, key: str) -> None:
        check_key(key)
        with self._reported():
            try:
                await _promptly(obstore.delete_async(self.store, key))
            except FileNotFoundError as error:
                if _NO_BUCKET.search(str(error)):
                    raise

    async def list(self, prefix: str) -> AsyncIterator[Blob]:
        check_prefix(prefix)
        pages = obstore.list(self.store, prefix, chunk_size=PAGE)
        while True:
            with self._reported():
                page = await _promptly(anext(pages, None))
            if page is None:
                return
            for item in page:
                if item["path"].startswith(prefix) and is_key(item["path"]):
                    yield Blob(item["path"], round(item["last_modified"].timestamp() * SECOND))

    async def close(self) -> None:
        """The driver closes its connections when it is collected."""

    async def _check_alive(self, key: str, upload: "asyncio.Future[Any]") -> None:
        """The driver shows no progress, so a second request tells a slow link from a dead one."""
        probe = asyncio.ensure_future(obstore.head_async(self.store, key))
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS * 0.8):
                await asyncio.wait([probe, upload], return_when=asyncio.FIRST_COMPLETED)
            # Any status will do, since even a refusal is a sign of life.
            if not upload.done() and (error := probe.exception()) and not _found(_STATUS, error):
                raise error
        finally:
            _abandon(probe)

    @contextmanager
    def _reported(self, reading: str | None = None) -> Iterator[None]:
        try:
            yield
        except DRIVER_ERRORS as error:
            # The driver's text quotes URLs and responses, and those hold tokens and signatures.
            if (
                reading
                and isinstance(error, FileNotFoundError)
                and not _NO_BUCKET.search(str(error))
            ):
                raise missing(reading, self._where) from None
            raise BlobUnavailable(f"Cannot use {self._where}: {_explain(error)}") from None


def _explain(error: Exception) -> str:
    code, status = _found(_CODE, error), _found(_STATUS, error)
    answer = " ".join(filter(None, (status, code)))
    if _NO_BUCKET.search(str(error)):
        return "it does not exist. Create it, or correct its name in the Component."
    if status in ("401", "403"):
        return (
            f"access was denied ({answer}). Check the Component's credentials, that they may "
            "read, write, list and delete there, and that it exists."
        )
    if status in ("408", "429") or status.startswith("5"):
        return f"it answered {answer}. Check the service's health and its rate limits."
    if answer:
        return f"it answered {answer}. Check the Component's endpoint, region and credentials."
    if isinstance(error, TimeoutError):
        return "it did not answer in time. Check the endpoint and the network."
    if "redirect" in str(error):
        return "it redirected the request. Check the Component's region and endpoint."
    if "InvalidCertificate" in str(error):
        return "its TLS certificate is not trusted. Put its authority in SSL_CERT_FILE."
    return (
        "it cannot be reached, or its answer cannot be read. "
        "Check the endpoint, the network, and that the Component has credentials."
    )


def _found(pattern: re.Pattern[str], error: BaseException) -> str:
    return match[1] if (match := pattern.search(str(error))) else ""


def _allowance(size: int) -> float:
    return TIMEOUT_SECONDS + size / SLOWEST_BYTES_PER_SECOND


async def _promptly(call: Awaitable[T]) -> T:
    async with asyncio.timeout(TIMEOUT_SECONDS):
        return await call


def _abandon(call: "asyncio.Future[Any]") -> None:
    """Also marks its error as seen, or asyncio would log the driver's text."""
    call.add_done_callback(lambda _: call.cancelled() or call.exception())
    call.cancel()


def client_options(*, allow_http: bool, verify: bool = True) -> "ClientConfig":
    # The driver's own deadline is the same for every size, so it is put out of the way.
    return {
        "allow_http": allow_http,
        "allow_invalid_certificates": not verify,
        "timeout": timedelta(days=1),
    }


def retries(count: int = 3) -> "RetryConfig":
    return {
        "max_retries": count,
        "retry_timeout": timedelta(seconds=TIMEOUT_SECONDS / 2),
        "backoff": {
            "init_backoff": timedelta(seconds=0.1),
            "max_backoff": timedelta(seconds=1),
            "base": 2,
        },
    }


def read_name(settings: Metadata, *aliases: str) -> str:
    """A name that becomes part of a URL."""
    name = settings.text(*aliases)
    if not re.fullmatch("[A-Za-z0-9][A-Za-z0-9._-]{0,254}", name):
        raise settings.refusal(
            f"{aliases[0]} is missing or not a plain name. "
            "Set it to one of letters, digits, '-', '_' and '.'."
        )
    return name


def read_endpoint(settings: Metadata, text: str, scheme: str = "https") -> SplitResult:
    with suppress(ValueError):
        url = urlsplit((text if "://" in text else f"{scheme}://{text}").rstrip("/"))
        plain = re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./~-]*)?", url.geturl(), re.ASCII)
        if plain and url.hostname and url.port != 0:
            return url
    raise settings.refusal(
        "its endpoint is not a plain HTTP or HTTPS address. "
        "Write it like https://host:port, with no user, password or query."
    )


@contextmanager
def refusing(settings: Metadata, problem: str) -> Iterator[None]:
    """The driver quotes the values that it rejects, so its text is dropped."""
    try:
        yield
    except DRIVER_ERRORS:
        raise settings.refusal(problem) from None


def check_header_safe(settings: Metadata, name: str, value: str) -> None:
    if not re.fullmatch("[ -~]*", value):
        raise settings.refusal(
            f"{name} has a line break or a character outside ASCII. Check how it was saved."
        )
