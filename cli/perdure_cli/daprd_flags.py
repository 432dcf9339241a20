"""Lets a command line written for daprd start a sidecar."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import typer
from typer.core import TyperCommand, TyperOption

from perdure.units import parse_bool
from perdure_cli.server_flags import checked

# These concern calls to the app, Dapr's control plane, or parts of daprd that Perdure lacks.
_UNUSED_VALUES = (
    *("app-port", "app-protocol", "app-channel-address", "app-max-concurrency"),
    *("app-health-check-path", "app-health-probe-interval", "app-health-probe-timeout"),
    *("app-health-threshold", "placement-host-address", "actors-service", "reminders-service"),
    *("control-plane-namespace", "control-plane-trust-domain"),
    *("sentry-address", "scheduler-job-streams", "profile-port", "allowed-origins"),
    *("read-buffer-size", "dapr-http-read-buffer-size"),
    *("actors-disseminate-timeout", "hot-reload-reconcile-interval", "disable-init-endpoints"),
    *("app-binding-options-timeout", "sentry-request-jwt-audiences"),
    *("log-file", "log-file-compression", "log-file-max-age", "log-file-max-backups"),
    *("log-file-max-size", "log-outputs", "log-timestamp-format"),
)
_UNUSED_SWITCHES = (
    *("app-ssl", "enable-app-health-check", "enable-profiling", "enable-api-logging"),
    "disable-builtin-k8s-secret-store",
)
FOR_DAPRD = (*_UNUSED_VALUES, *_UNUSED_SWITCHES)
"""`perdure run` gives these to the daprd that it starts."""
# Ignoring one of these would leave the sidecar more open than was asked for, or start a server
# where daprd would have answered and exited. Each has the value that means it is off.
_REFUSED = {
    "enable-mtls": ("false", "Perdure has no Sentry. Give --tls-cert, --tls-key and --tls-ca."),
    "unix-domain-socket": ("", "Perdure listens only on TCP. Restrict it with DAPR_API_TOKEN."),
    "version": ("false", "Perdure prints its version with `perdure --version`."),
    "build-info": ("false", "Perdure prints its version with `perdure --version`."),
    "wait": ("false", "To wait for a sidecar, poll /v1.0/healthz/outbound on its HTTP port."),
}
# Scripts and injectors pass these with an empty value to mean that they are not set.
_MAY_BE_EMPTY = (
    *("config", "resources-path", "components-path", "dapr-public-port"),
    *("dapr-internal-grpc-port", "dapr-block-shutdown-duration", "max-body-size", "mode"),
)

UNUSED = "perdure.unused_flags"
"""The key in the context's `meta` that holds the ignored flags."""


class Translation(NamedTuple):
    """The result of `translate`: the arguments to parse, and the daprd flags that are ignored."""

    arguments: list[str]
    unused: list[str]


def read_flags(
    arguments: Iterable[str],
    values: Collection[str],
    switches: Collection[str],
    short: Mapping[str, str] | None = None,
) -> Iterator[tuple[str, str]]:
    """Yields the name and value of each flag, ours or daprd's, written in Go's style or the usual.

    Flags are named without dashes, and `short` maps letters to names. A switch has the value
    "true" or "false". Any other argument is yielded as a value with no name.
    """
    takes_value = {*values, *_UNUSED_VALUES, "unix-domain-socket"}
    is_switch = {*switches, *_UNUSED_SWITCHES, "enable-mtls", "version", "build-info", "wait"}
    remaining = iter(arguments)
    for argument in remaining:
        flag, equals, value = argument.partition("=")
        name = flag.removeprefix("-").removeprefix("-") if flag.startswith("-") else ""
        # With an equals sign, a longer word is more likely a misspelt flag in Go's style.
        is_short = re.fullmatch(r"-\w(=.*|[^=]*)", argument, re.DOTALL)
        if short and is_short and flag[1] in short and name not in takes_value | is_switch:
            name = short[flag[1]]
            if flag[2:]:  # As in -p3000.
                equals, value = "=", argument[2:]
        if name in is_switch:
            value = "true" if not equals or checked(f"--{name}", parse_bool, value) else "false"
        elif name not in takes_value:
            name, value = "", argument
        elif not equals:
            following = next(remaining, None)
            if following is None or following.startswith("--"):
                raise typer.BadParameter("it needs a value.", param_hint=f"--{name}")
            value = following
        if name in _REFUSED and value != _REFUSED[name][0]:
            raise typer.BadParameter(f"{_REFUSED[name][1]} Leave it out.", param_hint=f"--{name}")
        yield name, value


def translate(
    arguments: Sequence[str], values: Collection[str], switches: Mapping[str, Sequence[str]]
) -> Translation:
    """Rewrites Go's `-flag` and `--switch=false`.

    Our own flags are named without dashes. Each switch maps to the arguments that turn it off.
    """
    result = Translation([], [])
    for name, value in read_flags(arguments, values, switches):
        if not name:
            result.arguments.append(value)
        elif name in switches:
            result.arguments[:] = [other for other in result.arguments if other != f"--{name}"]
            result.arguments.extend([f"--{name}"] if value == "true" else switches[name])
        elif name not in values:
            result.unused.append(f"--{name}")
        elif value or name not in _MAY_BE_EMPTY:
            result.arguments.append(f"--{name}={value}")
    return result


def flags_of(command: Any) -> tuple[list[str], dict[str, list[str]]]:
    """A command's flags that take a value, and its switches, as `translate` takes them."""
    options = [param for param in command.params if isinstance(param, TyperOption)]
    switches = {option.opts[0][2:]: option.secondary_opts for option in options if option.is_flag}
    names = [name for option in options if not option.is_flag for name in option.opts]
    return [name[2:] for name in names if name.startswith("--")], switches


class DaprdCommand(TyperCommand):
    """The `perdure sidecar` command, which accepts a command line written for daprd.

    Flags that Perdure has no use for are ignored and listed under `UNUSED`. A flag whose loss would
    weaken security is refused.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        arguments, ctx.meta[UNUSED] = translate(args, *flags_of(self))
        return super().parse_args(ctx, arguments)
