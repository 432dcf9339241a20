"""The flags and checks that the sidecar, the scheduler and the operator share."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import typer

if TYPE_CHECKING:
    from perdure.transport.tls import TlsFiles

P = ParamSpec("P")
T = TypeVar("T")


def checked(flag: str | None, read: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls `read`, and reports a `ValueError` as a bad value of the flag."""
    try:
        return read(*args, **kwargs)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None


def port_option(purpose: str, minimum: int = 0) -> Any:
    help_text = purpose if minimum else f"{purpose} 0 picks a free one."
    return typer.Option(min=minimum, max=65535, metavar="PORT", help=help_text)


def file_option(help_text: str) -> Any:
    return typer.Option(exists=True, dir_okay=False, metavar="FILE", help=help_text)


def all_or_none(flags: dict[str, Path | None]) -> None:
    missing = [flag for flag, path in flags.items() if path is None]
    if 0 < len(missing) < len(flags):
        raise typer.BadParameter(f"{', '.join(flags)} go together. Add {' and '.join(missing)}.")


def tls_files(cert: Path | None, key: Path | None, ca: Path | None) -> "TlsFiles | None":
    all_or_none({"--tls-cert": cert, "--tls-key": key, "--tls-ca": ca})
    if not (cert and key and ca):
        return None
    from perdure.transport.tls import TlsFiles  # It loads `cryptography`.

    return TlsFiles(cert, key, ca)
