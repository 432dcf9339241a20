"""`KeyValue` on a real etcd cluster.

aetcd's client opens one plaintext channel and hides revisions, so this uses its stubs over
channels of its own. Calls go to one member until it fails, and then to the next.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import grpc
from aetcd import rpc

from perdure.tasks import Tasks
from perdure_scheduler.kv.etcd_messages import SignInNeeded, changes_in, translate, txn_request
from perdure_scheduler.kv.etcd_tls import EtcdTls, EtcdTlsFiles
from perdure_scheduler.kv.protocol import (
    Change,
    Entry,
    HistoryLost,
    LeaseExpired,
    Outcome,
    Page,
    Put,
    RevisionIs,
    Space,
    StorageFull,
    Transaction,
    Unavailable,
    prefix_end,
)

log = logging.getLogger(__name__)

T = TypeVar("T")

_REQUIRE_LEADER = (("hasleader", "true"),)
"""A member that is cut off from its peers then fails calls and watches, where it would hang."""
_PROBE_KEY = b"perdure/probe"
_MAINTENANCE_DEADLINE = 60.0
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # etcd hangs up on a client that pings more often than every 5 s.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
)


@dataclass(frozen=True, slots=True)
class EtcdUser:
    """Whom the scheduler signs in as, where etcd has authentication turned on."""

    name: str
    password: str = field(repr=False)


class _Member:
    def __init__(self, endpoint: str, tls: EtcdTls | None) -> None:
        self.endpoint = endpoint
        self._retired: list[grpc.aio.Channel] = []
        self._closing = Tasks()
        self.token: tuple[tuple[str, str], ...] = ()
        """The metadata that says who is calling."""
        self.signed_in = False
        self.signing_in = asyncio.Lock()
        self._open(tls)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return _REQUIRE_LEADER + self.token

    def renew(self, tls: EtcdTls) -> None:
        """Certificates count only in a handshake, so a connection that works is left alone."""
        if tls != self._tls and self.unreachable:
            self._retired.append(self.channel)
            self._closing.spawn(self._close_later(self.channel), "close an etcd channel")
            self._open(tls)

    async def _close_later(self, channel: grpc.aio.Channel) -> None:
        """Closing cancels a channel's callers. One left open logs each handshake that fails."""
        await asyncio.sleep(_MAINTENANCE_DEADLINE)
        self._retired.remove(channel)
        await channel.close(None)

    async def close(self) -> None:
        await self._closing.close()
        for channel in (self.channel, *self._retired):
            await channel.close(None)

    def _open(self, tls: EtcdTls | None) -> None:
        self._tls, endpoint = tls, self.endpoint
        if tls:
            credentials = grpc.ssl_channel_credentials(tls.ca, tls.key, tls.cert)
            self.channel = grpc.aio.secure_channel(endpoint, credentials, _CHANNEL_OPTIONS)
        else:
            self.channel = grpc.aio.insecure_channel(endpoint, _CHANNEL_OPTIONS)
        self.auth = rpc.AuthStub(self.channel)
        self.keys = rpc.KVStub(self.channel)
        self.leases = rpc.LeaseStub(self.channel)
        # Called as a stream, each renewal would hold memory until the next garbage collection.
        self.renew_lease: Callable[..., Awaitable[Any]] = self.channel.unary_unary(
            "/etcdserverpb.Lease/LeaseKeepAlive",
            rpc.LeaseKeepAliveRequest.SerializeToString,
            rpc.LeaseKeepAliveResponse.FromString,
        )
        self.watches = rpc.WatchStub(self.channel)
        self.maintenance = rpc.MaintenanceStub(self.channel)

    @property
    def unreachable(self) -> bool:
        state = self.channel.get_state(try_to_connect=True)
        return state == grpc.ChannelConnectivity.TRANSIENT_FAILURE


class EtcdKeyValue:
    """`KeyValue` on a real etcd cluster, as the scheduler process uses it.

    Every call has a deadline. One that is safe to repeat is tried on each member in turn, and a
    transaction is sent only once.
    """

    def __init__(
        self,
        endpoints: Sequence[str],
        tls: EtcdTlsFiles | None = None,
        *,
        user: EtcdUser | None = None,
        deadline: float = 2.0,
    ) -> None:
        """`endpoints` are `host:port`. `deadline` bounds each attempt, and a watch's silence."""
        self._tls = tls
        self._user = user
        self._members = [
            _Member(endpoint, tls.current() if tls else None) for endpoint in endpoints
        ]
        self._deadline = deadline

    async def close(self) -> None:
        for member in self._members:
            await member.close()

    async def range(
        self, prefix: bytes, *, after: bytes = b"", limit: int = 1000, revision: int = 0
    ) -> Page:
        request = rpc.RangeRequest(
            key=max(prefix, after + b"\0"),
            range_end=prefix_end(prefix),
            limit=limit,
            revision=revision,
        )
        response = await self._on_any(lambda m: m.keys.Range(request, metadata=m.metadata))
        entries = [Entry(entry.key, entry.value, entry.mod_revision) for entry in response.kvs]
        return Page(entries, revision or response.header.revision, response.more)

    async def commit(self, transaction: Transaction) -> Outcome:
        # Tried once: only the caller knows whether it is safe to repeat.
        request = txn_request(transaction)
        response = await self._ask(
            self._current(), lambda m: m.keys.Txn(request, metadata=m.metadata)
        )
        return Outcome(response.succeeded, response.header.revision)

    async def grant(self, ttl: int) -> int:
        request = rpc.LeaseGrantRequest(TTL=ttl)
        granted = await self._on_any(
            lambda member: member.leases.LeaseGrant(request, metadata=member.metadata)
        )
        return int(granted.ID)

    async def keep_alive(self, lease: int) -> None:
        request = rpc.LeaseKeepAliveRequest(ID=lease)
        if (await self._on_any(lambda m: m.renew_lease(request, metadata=m.metadata))).TTL <= 0:
            raise LeaseExpired(f"Lease {lease} has ended.")

    async def revoke(self, lease: int) -> None:
        request = rpc.LeaseRevokeRequest(ID=lease)
        with suppress(LeaseExpired):
            await self._on_any(lambda m: m.leases.LeaseRevoke(request, metadata=m.metadata))

    async def watch(self, prefix: bytes, after: int) -> AsyncGenerator[Sequence[Change], None]:
        failures = 0
        while True:
            try:
                async with aclosing(self._watch_on(self._current(), prefix, after)) as responses:
                    async for changes in responses:
                        failures = 0
                        if changes:
                            after = changes[-1].revision
                            yield changes
            except Unavailable:
                failures += 1
                if failures > len(self._members):
                    raise

    async def compact(self, revision: int) -> None:
        request = rpc.CompactionRequest(revision=revision, physical=True)
        try:
            await self._ask(
                self._current(),
                lambda m: m.keys.Compact(request, metadata=m.token),
                _MAINTENANCE_DEADLINE,
            )
        except HistoryLost as error:
            if "has been compacted" not in str(error):
                raise

    async def delete_all(self, prefix: bytes) -> int:
        request = rpc.DeleteRangeRequest(key=prefix, range_end=prefix_end(prefix))
        response = await self._ask(
            self._current(),
            lambda m: m.keys.DeleteRange(request, metadata=m.metadata),
            _MAINTENANCE_DEADLINE,
        )
        return int(response.deleted)

    async def space(self) -> Space:
        return await self._space_of(self._current())

    async def _space_of(self, member: _Member) -> Space:
        request = rpc.StatusRequest()
        status = await self._ask(member, lambda m: m.maintenance.Status(request, metadata=m.token))
        return Space(status.dbSize, status.dbSizeInUse)

    async def defragment(self) -> bool:
        request = rpc.DefragmentRequest()
        for member in self._members:
            with suppress(Unavailable):
                space = await self._space_of(member)
                # Defragmenting stops a member for a while, so there has to be something to gain.
                if space.in_use < 0.9 * space.size:
                    await self._ask(
                        member,
                        lambda m: m.maintenance.Defragment(request, metadata=m.token),
                        _MAINTENANCE_DEADLINE,
                    )
        for alarm in (await self._alarm(action=rpc.AlarmRequest.GET)).alarms:
            if alarm.alarm == rpc.NOSPACE:
                await self._alarm(
                    action=rpc.AlarmRequest.DEACTIVATE, memberID=alarm.memberID, alarm=rpc.NOSPACE
                )
        try:
            # The quota is checked before the condition, which never holds.
            await self.commit(Transaction([RevisionIs(_PROBE_KEY, -1)], [Put(_PROBE_KEY, b"")]))
        except StorageFull:
            return False
        return True

    async def _alarm(self, **fields: int) -> Any:
        request = rpc.AlarmRequest(**fields)
        return await self._on_any(lambda m: m.maintenance.Alarm(request, metadata=m.token))

    async def _watch_on(
        self, member: _Member, prefix: bytes, after: int
    ) -> AsyncGenerator[list[Change], None]:
        """Yields an empty list for each response that holds no change."""
        # A watch on a revision that a wiped cluster has yet to reach would wait in silence.
        probe = rpc.RangeRequest(key=_PROBE_KEY)
        probed = await self._ask(member, lambda m: m.keys.Range(probe, metadata=m.metadata))
        if probed.header.revision < after:
            raise HistoryLost("etcd's revision went backwards: it was wiped or restored.")

        async def requests() -> AsyncGenerator[Any, None]:
            # One revision early, as etcd reports no progress to a watch that starts in the future.
            create = rpc.WatchCreateRequest(
                key=prefix, range_end=prefix_end(prefix), start_revision=max(after, 1)
            )
            yield rpc.WatchRequest(create_request=create)
            while True:
                await asyncio.sleep(self._deadline / 3)
                yield rpc.WatchRequest(progress_request=rpc.WatchProgressRequest())

        call = member.watches.Watch(requests(), metadata=member.metadata)
        try:
            while True:
                response = await self._on(member, call.read())
                if response is grpc.aio.EOF or response.canceled:
                    if response is not grpc.aio.EOF and response.compact_revision:
                        raise HistoryLost(f"etcd has compacted the changes after revision {after}.")
                    self._demote(member)
                    raise Unavailable(f"etcd at {member.endpoint} ended a watch.")
                # A progress report's revision is not used: some versions of etcd send it ahead
                # of the events that it covers.
                if not response.created:
                    yield changes_in(response, after)
        finally:
            call.cancel()

    def _current(self) -> _Member:
        return next((m for m in self._members if not m.unreachable), self._members[0])

    def _demote(self, member: _Member) -> None:
        self._members = [*(other for other in self._members if other is not member), member]

    async def _on_any(self, call: Callable[[_Member], Awaitable[T]]) -> T:
        """For calls that are safe to repeat."""
        attempts = len(self._members)
        while True:
            try:
                return await self._ask(self._current(), call)
            except Unavailable as error:
                attempts -= 1
                if not attempts or isinstance(error, StorageFull):
                    raise

    async def _ask(
        self,
        member: _Member,
        call: Callable[[_Member], Awaitable[T]],
        deadline: float | None = None,
    ) -> T:
        """Signs in when that is needed. A token expires, and ends with its member's process."""
        if self._user:
            await self._sign_in(member, self._user)
            used = member.token
            with suppress(SignInNeeded):
                return await self._on(member, call(member), deadline)
            if member.token == used:
                member.signed_in = False
            await self._sign_in(member, self._user)
        return await self._on(member, call(member), deadline)

    async def _sign_in(self, member: _Member, user: EtcdUser) -> None:
        async def authenticate() -> tuple[tuple[str, str], ...]:
            request = rpc.AuthenticateRequest(name=user.name, password=user.password)
            try:
                return (("token", (await member.auth.Authenticate(request)).token),)
            except grpc.aio.AioRpcError as error:
                # So that the schedulers can be given the user before etcd begins to ask for one.
                if "authentication is not enabled" in (error.details() or ""):
                    return ()
                raise

        async def sign_in_once() -> None:
            async with member.signing_in:
                if not member.signed_in:
                    member.token, member.signed_in = await authenticate(), True

        if not member.signed_in:
            await self._on(member, sign_in_once())

    async def _on(self, member: _Member, call: Awaitable[T], deadline: float | None = None) -> T:
        try:
            async with asyncio.timeout(deadline or self._deadline):
                return await call
        except TimeoutError:
            failure: Exception = Unavailable(f"etcd at {member.endpoint} did not answer in time.")
        except grpc.aio.AioRpcError as error:
            failure = translate(error, member.endpoint)
        if type(failure) is Unavailable:
            log.debug("a call to etcd failed", extra={"error": str(failure)})
            self._demote(member)
            if self._tls:
                tls = self._tls.current()
                for each in self._members:
                    each.renew(tls)
        raise failure
