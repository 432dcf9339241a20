"""Certificates for the calls between a run file's sidecars, from an authority made for one run."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509

from perdure.files import replace_private_file
from perdure.transport.identity import Identity
from perdure_cli.run.plan import Flags
from perdure_operator.pki.authority import CLIENT, SERVER, Authority, Subject

_LIFETIME = timedelta(days=10 * 365)
_FLAGS = {"tls.crt": "tls-cert", "tls.key": "tls-key", "ca.crt": "tls-ca"}


def issue(holders: list[tuple[Identity, Path]]) -> list[Flags]:
    """Writes each holder's files to its directory, and returns the flags that name them."""
    now = datetime.now(UTC)
    authority = Authority.create("perdure run", now)
    for identity, directory in holders:
        uri = x509.UniformResourceIdentifier(identity.uri("localhost"))
        subject = Subject("perdure", [uri, x509.DNSName(identity.dns_name)], [SERVER, CLIENT])
        for name, content in authority.issue_files(subject, now, _LIFETIME).items():
            replace_private_file(directory / name, content)
    return [
        {flag: [str(directory / name)] for name, flag in _FLAGS.items()} for _, directory in holders
    ]
