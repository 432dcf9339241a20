"""Turns a Component written for Dapr's Go driver, pgx, into what asyncpg takes."""

import hashlib
import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote

from perdure_sidecar.stores.metadata import DEFAULT_TIMEOUT, Metadata
from perdure_sidecar.stores.pool import DEFAULT_MAX_IDLE

DEFAULT_PORT = "5432"
DEFAULT_POOL_SIZE = 8
DEFAULT_CONNECT_TIMEOUT = 5.0
MAX_CONNECTION_STRING = 8192
MAX_PREFIX_BYTES = 30
"""PostgreSQL silently cuts names at 63 bytes, and our own part takes up to 33."""

_URL = re.compile(r"postgres(?:ql)?://(?:([^/?]*)@)?([^/?@]*)(?:/([^?@]*))?(?:\?(.*))?", re.S)
_PAIR = re.compile(r"\s*([\w.]+)\s*=\s*(?:'((?:[^'\\]|\\.)*)'|(?!')((?:[^\s\\]|\\.)*))\s*", re.S)
_HOST = re.compile(r"(?:\[([^\]]*)\]|([^:]*))(?::(.*))?", re.S)
_NAME = re.compile(r'(?:("[\w -]+"|\w+)\.)?("[\w -]+"|\w*)')
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_SEPARATE_KEYS = ("host", "hostaddr", "port", "database", "user", "sslrootcert")
_TUNING = (
    "pool_",
    "keepalives",
    "tcp_user_timeout",
    "statement_cache_",
    "description_cache_",
    "min_read_buffer_size",
    "fallback_application_name",
    "load_balance_hosts",
    "target_session_attrs",
    "sslsni",
    "sslcompression",
)
"""Prefixes of options that tune the client, and mean nothing to asyncpg or to the server."""
_KEEPALIVE = {
    "keepalives_idle": ("TCP_KEEPIDLE", 30),
    "keepalives_interval": ("TCP_KEEPINTVL", 10),
    "keepalives_count": ("TCP_KEEPCNT", 3),
    "tcp_user_timeout": ("TCP_USER_TIMEOUT", 0),
}
"""libpq's options, each with its socket option and our default. Zero leaves the system's."""
_UNENFORCEABLE = {
    "channel_binding": ("disable", "prefer"),
    "gssencmode": ("disable", "prefer"),
    "require_auth": (),
    "requirepeer": (),
    "sslcrldir": (),
    "krbspn": (),
    "service": (),
    "servicefile": (),
}
"""Options that asyncpg cannot honour, each with the values that demand nothing."""


@dataclass(frozen=True, slots=True)
class Settings:
    """A validated `state.postgresql` Component, as `read` returns it for `PostgresStore`.

    Its `repr` leaves out the options, which hold the password.
    """

    hosts: tuple[tuple[str, int], ...]
    options: Mapping[str, str] = field(repr=False)
    """By libpq's names. As in pgx, those that the driver does not know are server settings."""
    schema: str | None
    prefix: str
    pool_size: int
    timeout: float
    connect_timeout: float
    named_statements: bool
    max_idle: float
    keepalive: bool
    tcp_options: Mapping[str, int]
    """By the names that the `socket` module gives them."""


def read(metadata: Metadata, version: str) -> Settings:
    metadata.refuse_flags(
        "useAzureAD", "useAWSIAM", remedy="Sign in with a password or a client certificate."
    )
    options = connection_options(metadata)
    options |= {key: metadata.text(key) for key in _SEPARATE_KEYS if metadata.text(key)}
    if metadata.secret("password"):
        options["password"] = metadata.secret("password")
    if not options:
        raise metadata.refusal(
            "it has no connectionString. Add one, or host, database, user and password. If it "
            "comes from a secret, check that the secret exists."
        )
    if any("\0" in text for pair in options.items() for text in pair):
        raise metadata.refusal("a connection setting holds a NUL character. Remove it.")
    _settle_security(metadata, options)
    hosts = _hosts(metadata, options)

    tuning = Metadata(metadata.kind, dict(options))
    timeout = metadata.seconds("timeout", "timeoutInSeconds", default=DEFAULT_TIMEOUT)
    mode = metadata.text("queryExecMode") or tuning.text("default_query_exec_mode")
    for key in ("connect_timeout", "default_query_exec_mode"):
        options.pop(key, None)
    return Settings(
        hosts,
        {"application_name": "perdure"}
        | {key: value for key, value in options.items() if not key.startswith(_TUNING)},
        *_table_names(metadata, version),
        pool_size=metadata.whole_number("maxConns", 0)
        or tuning.whole_number("pool_max_conns", 0)
        or DEFAULT_POOL_SIZE,
        timeout=timeout,
        # Each host gets its turn within the call's deadline, however many are silent.
        connect_timeout=min(
            tuning.seconds("connect_timeout", default=DEFAULT_CONNECT_TIMEOUT), timeout / len(hosts)
        ),
        named_statements=mode in ("", "cache_statement"),
        max_idle=metadata.seconds("connectionMaxIdleTime", default=0)
        or tuning.seconds("pool_max_conn_idle_time", default=DEFAULT_MAX_IDLE),
        keepalive=tuning.whole_number("keepalives", 1) != 0,
        tcp_options={
            option: value
            for key, (option, default) in _KEEPALIVE.items()
            if (value := tuning.whole_number(key, default))
        },
    )


def connection_options(metadata: Metadata) -> dict[str, str]:
    """The parts of the connection string, by libpq's names."""
    text = metadata.text("connectionString", "url")
    try:
        if len(text) > MAX_CONNECTION_STRING:
            raise ValueError
        pairs = _parse_url(text) if re.match(r"[\w+]+://", text) else _parse_pairs(text)
    except ValueError:
        raise metadata.refusal(
            "its connectionString cannot be read. Write postgres://user:password@host:5432/name, "
            "with special characters percent-encoded, or host=... user=... password='...' "
            "database=..., with a backslash before a quote in a value."
        ) from None
    return {"database" if key == "dbname" else key: value for key, value in pairs if value}


def _parse_url(text: str) -> list[tuple[str, str]]:
    if not (url := _URL.fullmatch(text)):
        raise ValueError
    credentials, authority, database, query = url.groups("")
    user, _, password = credentials.partition(":")
    hosts, ports = [], []
    for entry in authority.split(","):
        if not (parts := _HOST.fullmatch(entry)):
            raise ValueError
        hosts.append(parts[1] or parts[2] or "")
        ports.append(parts[3] or "")
    named = {
        "user": user,
        "password": password,
        "host": ",".join(hosts),
        "port": ",".join(ports),
        "database": database,
    }
    extra = parse_qsl(query.strip("&"), strict_parsing=True) if query else []
    return [*((key, unquote(value)) for key, value in named.items()), *extra]


def _parse_pairs(text: str) -> list[tuple[str, str]]:
    pairs, position = [], 0
    while position < len(text):
        if not (pair := _PAIR.match(text, position)):
            raise ValueError
        pairs.append((pair[1], re.sub(r"\\([\\' ])", r"\1", pair[2] or pair[3] or "")))
        position = pair.end()
    return pairs


def _settle_security(metadata: Metadata, options: dict[str, str]) -> None:
    for key, harmless in _UNENFORCEABLE.items():
        if key in options and options.pop(key) not in harmless:
            raise metadata.refusal(
                f"Perdure cannot honour {key} in the connectionString. Remove it; "
                "sslmode=verify-full authenticates the server."
            )
    if options.get("sslrootcert") == "system":
        options["sslmode"] = "verify-full"
    mode = options.get("sslmode", "prefer")
    if mode not in _SSL_MODES:
        raise metadata.refusal(f"its sslmode is unknown. Use one of {', '.join(_SSL_MODES)}.")
    if mode == "verify-full" and "hostaddr" in options and "host" in options:
        raise metadata.refusal(
            "with sslmode=verify-full, Perdure connects to the name that it verifies. "
            "Remove hostaddr."
        )
    # Given no authority, pgx trusts the system's, and asyncpg only one in the home directory.
    ambient = os.environ.get("PGSSLROOTCERT") or os.path.exists(
        os.path.expanduser("~/.postgresql/root.crt")
    )
    root = options.get("sslrootcert")
    if root == "system" or (mode.startswith("verify") and not root and not ambient):
        if not (system := ssl.get_default_verify_paths().cafile):
            raise metadata.refusal("this system lists no trusted authorities. Set sslrootcert.")
        options["sslrootcert"] = system


def _hosts(metadata: Metadata, options: dict[str, str]) -> tuple[tuple[str, int], ...]:
    named = options.pop("host", os.environ.get("PGHOST", ""))
    hosts = [host.strip() or "localhost" for host in options.pop("hostaddr", named).split(",")]
    listed = options.pop("port", os.environ.get("PGPORT", ""))
    ports = [port.strip() or DEFAULT_PORT for port in listed.split(",")]
    if len(ports) == 1:
        ports *= len(hosts)
    if len(ports) != len(hosts) or not all(
        re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536 for port in ports
    ):
        raise metadata.refusal(
            "its port is wrong. Give one number from 1 to 65535, or one for each host."
        )
    return tuple(zip(hosts, map(int, ports), strict=True))


def dapr_table(metadata: Metadata, version: str) -> str:
    """The quoted name of the table in which Dapr keeps this Component's rows."""
    schema, name = _name(metadata, version)
    table = (name or "state") if version == "v1" else f"{name}state"
    return f'"{schema}"."{table}"' if schema else f'"{table}"'


def _name(metadata: Metadata, version: str) -> tuple[str, str]:
    key = "tableName" if version == "v1" else "tablePrefix"
    if not (parts := _NAME.fullmatch(metadata.text(key))):
        raise metadata.refusal(
            f"{key} is not an SQL name. Write name or schema.name in letters, digits and _."
        )
    schema, name = (part[1:-1] if '"' in part else part.lower() for part in parts.groups(""))
    return schema, name


def _table_names(metadata: Metadata, version: str) -> tuple[str | None, str]:
    schema, prefix = _name(metadata, version)
    if version == "v1":
        prefix = "" if prefix in ("", "state") else f"{prefix}_"
    if len(prefix.encode()) > MAX_PREFIX_BYTES:
        prefix = f"{prefix[:4]}_{hashlib.sha256(prefix.encode()).hexdigest()[:12]}_"
    return schema or None, prefix
