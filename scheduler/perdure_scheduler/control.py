"""Answers the Kubernetes operator, which replaces the CA and knows which namespaces have gone."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import quote, unquote

from google.protobuf.message import DecodeError, Message

from perdure import control
from perdure.transport import Handlers, Identity, Refused, Unreachable
from perdure.transport.tls import WatchedFiles
from perdure.wire import control_pb2 as wire
from perdure_scheduler.jobs import layout
from perdure_scheduler.jobs.partitions import PARTITION_COUNT
from perdure_scheduler.kv.etcd_tls import EtcdTlsFiles
from perdure_scheduler.kv.protocol import KeyValue, KeyValueError
from perdure_scheduler.placement.records import APPS_PREFIX

log = logging.getLogger(__name__)

_PARTITIONS = [layout.partition_prefix(number) for number in range(PARTITION_COUNT)]


class ControlService:
    """Tells the operator which certificates are loaded, and deletes a namespace's keys for it.

    It refuses every other caller. A scheduler that has TLS mounts it.
    """

    def __init__(self, kv: KeyValue, tls: WatchedFiles, etcd_tls: EtcdTlsFiles | None) -> None:
        self._kv, self._tls, self._etcd_tls = kv, tls, etcd_tls

    def mount(self, handlers: Handlers) -> None:
        handlers.add_unary(control.CERTIFICATES, partial(_for_operator, self._certificates))
        handlers.add_unary(control.NAMESPACES, partial(_for_operator, self._namespaces))
        handlers.add_unary(control.FORGET, partial(_for_operator, self._forget))

    async def _certificates(self, _: bytes) -> wire.Certificates:
        mesh = self._tls.current()
        reply = wire.Certificates(mesh=wire.Loaded(roots=mesh.roots, chain=mesh.chain))
        if self._etcd_tls:
            etcd = self._etcd_tls.current()
            reply.etcd.CopyFrom(wire.Loaded(roots=etcd.ca or b"", chain=etcd.cert or b""))
        return reply

    async def _namespaces(self, _: bytes) -> wire.Namespaces:
        """Reads one key of each namespace in each partition, however many jobs there are."""
        found = set()
        for prefix in _PARTITIONS:
            after = b""
            while entries := (await self._kv.range(prefix, after=after, limit=1)).entries:
                name = entries[0].key[len(prefix) :].partition(b"/")[0]
                found.add(unquote(name))
                after = max(prefix + name + b"/\xff", entries[0].key)
        return wire.Namespaces(names=sorted(found))

    async def _forget(self, request: bytes) -> wire.Namespaces:
        forgotten = wire.Namespaces()
        for name in wire.Namespaces.FromString(request).names:
            # A placement record lasts exactly as long as its app has a sidecar. So one that is
            # there means that the namespace has been created again, or that a lease has yet to end.
            placed = APPS_PREFIX + f"{quote(name, safe='')}/".encode()
            if (await self._kv.range(placed, limit=1)).entries:
                continue
            count = 0
            for prefix in (*_PARTITIONS, layout.FENCES):
                count += await self._kv.delete_all(layout.namespace_prefix(prefix, name))
            log.info("deleted a namespace's keys", extra={"namespace": name, "keys": count})
            forgotten.names.append(name)
        return forgotten


async def _for_operator(
    answer: Callable[[bytes], Awaitable[Message]], request: bytes, caller: Identity | None
) -> bytes:
    if caller != control.OPERATOR:
        raise Refused("Only Perdure's operator may make this call.")
    try:
        return (await answer(request)).SerializeToString()
    except DecodeError:
        raise Refused("The request is malformed. Run the same version at both ends.") from None
    except KeyValueError as error:
        raise Unreachable(str(error)) from None
