"""Carries payloads to their target and back, through the stages in order: encrypt, then offload."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol, TypeVar

from google.protobuf.message import Message
from google.protobuf.wrappers_pb2 import StringValue

from perdure.clock import Clock
from perdure.instants import seconds_between
from perdure.metrics import Registry
from perdure_sidecar.core import envelopes
from perdure_sidecar.core.blobs import Upload
from perdure_sidecar.core.envelopes import Ref
from perdure_sidecar.core.errors import (
    PayloadCorrupt,
    PayloadTampered,
    PayloadUnavailable,
    WorkflowError,
    detached,
)
from perdure_sidecar.core.policy import Offload
from perdure_sidecar.payloads.protocol import (
    BlobCorrupt,
    BlobMissing,
    BlobStores,
    BlobUnavailable,
)

T = TypeVar("T")
R = TypeVar("R")

AT_ONCE = 8
_PREFIX = "dapr_runtime_workflow_payload_"
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Stage(Protocol):
    """A reversible change, such as encryption, that `Pipeline` makes before it offloads bytes.

    The payload's reference says whether the stage applies, so older payloads stay readable.
    """

    async def encode(self, ref: Ref, data: bytes) -> bytes: ...

    async def decode(self, ref: Ref, data: bytes) -> bytes: ...


class _Encryption:
    def __init__(self, blob_stores: BlobStores) -> None:
        self._blob_stores = blob_stores

    async def encode(self, ref: Ref, data: bytes) -> bytes:
        if ref.crypto is None:
            return data
        return (await self._blob_stores.cipher(*ref.crypto)).encrypt(data, ref.key.encode())

    async def decode(self, ref: Ref, data: bytes) -> bytes:
        if ref.crypto is None:
            return data
        return (await self._blob_stores.cipher(*ref.crypto)).decrypt(data, ref.key.encode())


class Pipeline:
    """Stores, fetches and deletes offloaded payloads for the runtime, and measures each transfer.

    A fetched payload is checked against the checksum in its reference. Failures are raised as
    `PayloadUnavailable`, which may pass, or as `PayloadCorrupt`, which will not.
    """

    def __init__(
        self, blob_stores: BlobStores, clock: Clock, registry: Registry, *, signed: bool = False
    ) -> None:
        self._corrupt = PayloadTampered if signed else PayloadCorrupt
        self.blob_stores = blob_stores
        self._clock = clock
        self._stages: Sequence[Stage] = (_Encryption(blob_stores),)
        labels = "component", "direction"
        self._count = registry.counter(
            _PREFIX + "offload_total",
            "Number of attempts to store, fetch or delete an offloaded payload, by their result.",
            *labels,
            "result",
        )
        self._bytes = registry.counter(
            _PREFIX + "offload_bytes",
            "Bytes of offloaded payloads that were stored or fetched, before any encryption.",
            *labels,
        )
        self._latency = registry.histogram(
            _PREFIX + "offload_latency_seconds",
            "Seconds that it took to store, fetch or delete one offloaded payload successfully.",
            _SECONDS,
            *labels,
        )
        self.swept = registry.counter(
            _PREFIX + "sweeper_deleted_total",
            "Number of offloaded payloads that were deleted because no workflow referred to them.",
            "component",
        )

    async def store(self, uploads: Sequence[Upload], offload: Offload | None = None) -> None:
        """Raises `PayloadUnavailable`, and some may then have been stored."""
        began = self._clock.now()
        await _each(self._put, uploads)
        took = seconds_between(began, self._clock.now())
        if offload and took > offload.grace_period / 2:  # The sweeper may be about to take it.
            raise PayloadUnavailable(
                f"Offloading a payload took {took:.0f} s, over half of the sweeper's grace "
                "period. Raise payloadOffload.sweeper.gracePeriod."
            )

    async def restore(self, message: Message) -> None:
        """Swaps each envelope for its payload. Raises `PayloadUnavailable` or `PayloadCorrupt`."""
        refs = list(dict.fromkeys(envelopes.refs_in(message)))
        if not refs:
            return
        payloads = dict(zip(refs, await _each(self._get, refs), strict=True))

        def swap(value: StringValue) -> bool:
            if ref := envelopes.ref_of(value):
                value.Clear()
                value.value = payloads[ref]
            return ref is not None

        envelopes.rewrite(message, swap)

    async def restore_all(self, kind: type[Message], raws: Sequence[bytes]) -> list[bytes]:
        """A few at a time, so that a long history is in memory once and not three times."""

        async def restored(raw: bytes) -> bytes:
            if not envelopes.may_hold_one(raw):
                return raw
            await self.restore(message := kind.FromString(raw))
            return message.SerializeToString()

        return await _each(restored, raws)

    async def delete(self, blobs: Sequence[tuple[str, str]]) -> None:
        """By Component and key. Raises `PayloadUnavailable`."""
        await _each(self._delete, blobs)

    async def abandon(self, refs: Sequence[Ref]) -> None:
        """Deletes blobs that no commit can refer to. The sweeper deletes any that this misses."""
        with suppress(PayloadUnavailable):
            await self.delete([(ref.component, ref.key) for ref in refs])

    async def _put(self, upload: Upload) -> None:
        ref, data = upload
        try:
            with self._measured(ref.component, "put", ref.size):
                for stage in self._stages:
                    data = await stage.encode(ref, data)
                await (await self.blob_stores.target(ref.component)).put(ref.key, data)
        except BlobUnavailable as error:
            raise PayloadUnavailable(
                f"A payload of {ref.size:,} bytes cannot be offloaded to component "
                f"{ref.component!r}: {error}"
            ) from None

    async def _get(self, ref: Ref) -> str:
        which = f"Offloaded payload {ref.key!r} ({ref.size:,} bytes)"
        try:
            with self._measured(ref.component, "get", ref.size):
                data = await (await self.blob_stores.target(ref.component)).get(ref.key)
                for stage in reversed(self._stages):
                    data = await stage.decode(ref, data)
                if hashlib.sha256(data).hexdigest() != ref.sha256:
                    raise BlobCorrupt("its SHA-256 checksum does not match.")
        except BlobUnavailable as error:
            raise PayloadUnavailable(
                f"{which} is not retrievable from component {ref.component!r}: {error}"
            ) from None
        except BlobCorrupt as error:
            raise self._corrupt(
                f"{which} in component {ref.component!r} is corrupt: {error} Find out what else "
                "writes there."
            ) from None
        return data.decode()

    async def _delete(self, blob: tuple[str, str]) -> None:
        component, key = blob
        try:
            with self._measured(component, "delete", 0):
                await (await self.blob_stores.target(component)).delete(key)
        except BlobUnavailable as error:
            raise PayloadUnavailable(
                f"A blob cannot be deleted from component {component!r}: {error}"
            ) from None

    @contextmanager
    def _measured(self, component: str, direction: str, size: int) -> Iterator[None]:
        began = self._clock.monotonic()
        try:
            yield
        except (BlobUnavailable, BlobCorrupt) as error:
            results = {BlobMissing: "missing", BlobCorrupt: "corrupt"}
            self._count.add(component, direction, results.get(type(error), "failed"))
            raise
        self._count.add(component, direction, "success")
        self._bytes.add(component, direction, amount=size)
        self._latency.observe(self._clock.monotonic() - began, component, direction)


async def _each(act: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
    """A few at once, with the results in order. After a failure no more are begun."""
    pending = list(enumerate(items))[::-1]
    results: dict[int, R] = {}
    failures: list[WorkflowError] = []

    async def work() -> None:
        while pending and not failures:
            index, item = pending.pop()
            try:
                results[index] = await act(item)
            except WorkflowError as error:
                failures.append(detached(error))

    await asyncio.gather(*(work() for _ in range(min(AT_ONCE, len(pending)))))
    if failures:
        raise failures.pop(0)
    return [results[index] for index in range(len(results))]
