"""Certificates for `perdure run`: for the calls between its sidecars, and for signing history."""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import quote

from cryptography import x509

from perdure.files import replace_private_file
from perdure.transport import tls
from perdure.transport.identity import Identity
from perdure_cli.run.plan import AppPlan, Flags, namespace
from perdure_operator.pki.authority import CLIENT, SERVER, Authority, Subject

_LIFETIME = timedelta(days=10 * 365)
_FLAGS = {"tls.crt": "tls-cert", "tls.key": "tls-key", "ca.crt": "tls-ca"}
_RETIRED = "retired-ca.crt"


def issue(holders: list[tuple[Identity, Path]], *, signs: bool = False) -> list[Flags]:
    """Writes each holder's files to its directory, and returns the flags that name them.

    The authority is made for this call, and its key is not kept. Signed history outlives a run, so
    with `signs` the last run's files are used again if they can be, and its CA is retired if not.
    """
    if not (signs and _are_usable(holders)):
        now = datetime.now(UTC)
        authority = Authority.create("perdure run", now)
        for identity, directory in holders:
            _retire(directory)
            uri = x509.UniformResourceIdentifier(identity.uri("localhost"))
            subject = Subject("perdure", [uri, x509.DNSName(identity.dns_name)], [SERVER, CLIENT])
            files = authority.issue_files(subject, now, _LIFETIME) | {"ca.crt": authority.pem}
            for name, content in files.items():
                replace_private_file(directory / name, content)
    for _, directory in holders if signs else ():
        (directory / _RETIRED).touch()
    names = _FLAGS | ({_RETIRED: "retired-ca"} if signs else {})
    return [
        {flag: [str(directory / name)] for name, flag in names.items()} for _, directory in holders
    ]


def with_signing_certificate(plan: AppPlan) -> AppPlan:
    """For an app that runs on its own."""
    identity = Identity(namespace(), plan.app_id)
    name = quote(str(identity), safe="")
    directory = Path(plan.flag("data-dir") or ".perdure", "certificates", name).absolute()
    [flags] = issue([(identity, directory)], signs=True)
    return replace(plan, flags={**flags, **plan.flags})


def _are_usable(holders: list[tuple[Identity, Path]]) -> bool:
    with suppress(tls.BadCertificate):
        files = ((tls.TlsFiles(*(at / name for name in _FLAGS)), who) for who, at in holders)
        return len({tls.load(*each).roots for each in files}) == 1
    return False


def _retire(directory: Path) -> None:
    """Only a directory whose certificate has ever signed has the file."""
    with suppress(FileNotFoundError):
        roots = (directory / _RETIRED).read_bytes() + (directory / "ca.crt").read_bytes()
        replace_private_file(directory / _RETIRED, roots)
