"""Reads a `state.redis` Component."""

import logging
import re
import ssl
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from perdure_sidecar.stores.metadata import DEFAULT_TIMEOUT, Metadata
from perdure_sidecar.stores.pool import DEFAULT_MAX_IDLE

log = logging.getLogger(__name__)

DEFAULT_PORT = 6379
DEFAULT_POOL_SIZE = 8
DEFAULT_CONNECT_TIMEOUT = 5.0
NO_CLUSTER = (
    "Redis Cluster is not supported, because it cannot keep a write atomic while it moves keys. "
    "Use a single Redis, with or without Sentinel, or state.postgresql."
)

_ADDRESS = re.compile(r"(?:\[([\w:.%]+)\]|([\w.-]+))(?::([0-9]{1,5}))?")


@dataclass(frozen=True, slots=True)
class Login:
    """The user name and password for a Redis server or sentinel. Its `repr` hides the password."""

    username: str | None
    password: str | None = field(repr=False)


@dataclass(frozen=True, slots=True)
class Settings:
    """A validated `state.redis` Component, as `read` returns it for `RedisStore`."""

    hosts: tuple[tuple[str, int], ...]
    """The server, or the sentinels if there is a `master_name`."""
    master_name: str | None
    login: Login
    sentinel_login: Login
    database: int
    tls: ssl.SSLContext | None
    pool_size: int
    timeout: float
    connect_timeout: float
    max_idle: float


def read(metadata: Metadata) -> Settings:
    metadata.refuse_flags(
        "useEntraID", "useAzureAD", "useOIDC", remedy="Use redisUsername and redisPassword."
    )
    kind = metadata.text("redisType").lower()
    # With failover, Dapr takes "cluster" to mean a master and its replicas behind sentinels.
    if kind == "cluster" and not metadata.flag("failover"):
        raise metadata.refusal(NO_CLUSTER)
    if kind not in ("", "node", "cluster"):
        raise metadata.refusal("its redisType is unknown. Set it to node, or leave it out.")
    hosts = _hosts(metadata)
    master_name = None
    if metadata.flag("failover"):
        master_name = metadata.text("sentinelMasterName")
        if not master_name:
            raise metadata.refusal("failover is on and no master is named. Add sentinelMasterName.")
    elif len(hosts) > 1:
        raise metadata.refusal(
            "redisHost lists several servers. Give one, or set failover if they are sentinels."
        )
    if metadata.text("ttlInSeconds") not in ("", "0", "-1"):
        log.warning("ttlInSeconds does not apply to workflows: stateRetentionPolicy removes them")
    limits = (
        metadata.seconds(k, default=0, bare_unit="ms") for k in ("readTimeout", "writeTimeout")
    )
    timeout = max(limits) or DEFAULT_TIMEOUT
    dial = metadata.seconds("dialTimeout", default=DEFAULT_CONNECT_TIMEOUT, bare_unit="ms")
    return Settings(
        hosts,
        master_name,
        _login(metadata, "redis"),
        _login(metadata, "sentinel"),
        database=metadata.whole_number("redisDB", 0),
        tls=_tls(metadata),
        pool_size=metadata.whole_number("poolSize", 0) or DEFAULT_POOL_SIZE,
        timeout=timeout,
        connect_timeout=min(dial, timeout / len(hosts)),
        max_idle=metadata.seconds("idleTimeout", default=DEFAULT_MAX_IDLE, bare_unit="ms"),
    )


def _login(metadata: Metadata, role: str) -> Login:
    username, password = metadata.text(f"{role}Username"), metadata.secret(f"{role}Password")
    return Login(username or None, password or None)


def _hosts(metadata: Metadata) -> tuple[tuple[str, int], ...]:
    default_port = metadata.whole_number("redisPort", DEFAULT_PORT)
    hosts = []
    for entry in metadata.text("redisHost").split(","):
        address = _ADDRESS.fullmatch(entry.strip())
        if not address or not 0 < (port := int(address[3] or default_port)) < 65536:
            raise metadata.refusal(
                "redisHost is missing or is not an address. Write it like localhost:6379."
            )
        hosts.append((address[1] or address[2], port))
    return tuple(hosts)


def _tls(metadata: Metadata) -> ssl.SSLContext | None:
    certificate, key = metadata.text("clientCert"), metadata.text("clientKey")
    if not metadata.flag("enableTLS"):
        if certificate or key:
            raise metadata.refusal("it has a client certificate, but TLS is off. Set enableTLS.")
        return None
    context = ssl.create_default_context()
    if metadata.flag("insecureSkipTLSVerify"):
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if certificate or key:
        try:
            # OpenSSL reads keys only from files. Nobody else can enter this directory.
            with tempfile.TemporaryDirectory() as directory:
                chain = Path(directory, "client.pem")
                chain.write_text(f"{certificate}\n{key}\n", encoding="utf-8")
                context.load_cert_chain(chain, password="")
        except ssl.SSLError:
            raise metadata.refusal(
                "clientCert and clientKey cannot be loaded. Give the PEM text of a certificate "
                "and of its unencrypted key."
            ) from None
        except OSError as error:
            raise metadata.refusal(
                f"clientKey needs a temporary file ({error.strerror}). Set TMPDIR to a writable "
                "directory."
            ) from None
    return context
