"""What both ends of a gRPC link agree on."""

from dataclasses import dataclass
from typing import TypeAlias

import grpc

from perdure.grpc_options import NO_SHEDDING_BY_AGE
from perdure.transport.protocol import MAX_MESSAGE_BYTES

Options: TypeAlias = list[tuple[str, int | str]]

PATH_PREFIX = "/perdure.internal.v1/"
REFUSED = grpc.StatusCode.FAILED_PRECONDITION

# What a server sends on a stream starts with one of these. The end is a message and not a status,
# because grpc.aio discards a status, and any unread messages, if it arrives during a write.
MESSAGE, END_REFUSED, END = b"m", b"r", b"e"


@dataclass(frozen=True, slots=True)
class GrpcSettings:
    """The size limit and the timeouts, in seconds, of a `GrpcTransport`'s channels and servers."""

    max_message_bytes: int = MAX_MESSAGE_BYTES
    ping_period: float = 2.0
    ping_timeout: float = 5.0
    connect_timeout: float = 3.0
    longest_reconnect_delay: float = 1.0
    idle_channel_lifetime: float = 60.0

    def client_options(self) -> Options:
        return [
            *self._shared_options(),
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.service_config_disable_resolution", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", _ms(self.longest_reconnect_delay)),
            ("grpc.dns_min_time_between_resolutions_ms", _ms(self.longest_reconnect_delay)),
            # Despite its name, this is how long one attempt to connect may take.
            ("grpc.min_reconnect_backoff_ms", _ms(self.connect_timeout)),
        ]

    def server_options(self) -> Options:
        return [
            *self._shared_options(),
            ("grpc.so_reuseport", 0),
            ("grpc.http2.max_ping_strikes", 0),
            ("grpc.http2.min_ping_interval_without_data_ms", _ms(self.ping_period / 2)),
            # By default, a burst of over 1,000 calls that the loop has yet to accept is shed.
            ("grpc.server.max_pending_requests", 20_000),
            ("grpc.server.max_pending_requests_hard_limit", 30_000),
            NO_SHEDDING_BY_AGE,
        ]

    def _shared_options(self) -> Options:
        return [
            ("grpc.max_receive_message_length", self.max_message_bytes + len(MESSAGE)),
            ("grpc.keepalive_time_ms", _ms(self.ping_period)),
            ("grpc.keepalive_timeout_ms", _ms(self.ping_timeout)),
            ("grpc.http2.ping_timeout_ms", _ms(self.ping_timeout)),
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.max_pings_without_data", 0),
        ]


def _ms(seconds: float) -> int:
    return round(seconds * 1000)
