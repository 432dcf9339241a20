"""Reads a `dapr.yaml`, by the rules of `dapr run -f`."""

import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from urllib.parse import quote

from perdure.manifests.problems import Findings, KeyPath, Location, dotted, quoted
from perdure.manifests.source import files
from perdure.manifests.source.documents import Document, decode, parse
from perdure.manifests.spelling import near_miss
from perdure.units import parse_bool, parse_quantity
from perdure_cli.run.daprd import dapr_home
from perdure_cli.run.plan import CONSOLE, FILE, FILE_AND_CONSOLE, AppPlan, Flags, tidied
from perdure_cli.sidecar import check_app_id

MAX_APPS = 100


def _integer(text: str, largest: int = 2**31 - 1) -> str:
    """As in Dapr, zero and less mean that the field is not set."""
    digits = text.removeprefix("-")
    if not (digits.isascii() and digits.isdecimal() and len(digits) < 20) or int(text) > largest:
        raise ValueError(f"{quoted(text)} is not a whole number up to {largest}. Write one.")
    return str(int(text)) if int(text) > 0 else ""


def _switch(text: str) -> str:
    return "true" if parse_bool(text) else ""


def _size(text: str) -> str:
    return str(parse_quantity(text))


def _one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.lower():
                return choice
        raise ValueError(f"{quoted(text)} is not known. Use one of {', '.join(choices)}.")

    return read


def _no_socket(_: str) -> str:
    raise ValueError("Perdure listens only on TCP. Remove it, and set DAPR_API_TOKEN instead.")


_port = partial(_integer, largest=65535)
_destination = _one_of(CONSOLE, FILE, FILE_AND_CONSOLE)

# Each field that stands for a flag, with the flag and the function that checks the field.
_SHARED_FLAGS: dict[str, tuple[str, Callable[[str], str]]] = {
    "appProtocol": ("app-protocol", _one_of("http", "https", "grpc", "grpcs", "h2c")),
    "appSSL": ("app-ssl", _switch),
    "appMaxConcurrency": ("app-max-concurrency", _integer),
    "enableAppHealthCheck": ("enable-app-health-check", _switch),
    "appHealthCheckPath": ("app-health-check-path", str),
    "appHealthProbeInterval": ("app-health-probe-interval", _integer),
    "appHealthProbeTimeout": ("app-health-probe-timeout", _integer),
    "appHealthThreshold": ("app-health-threshold", _integer),
    "apiListenAddresses": ("dapr-listen-addresses", str),
    "maxBodySize": ("max-body-size", _size),
    "readBufferSize": ("read-buffer-size", _size),
    "enableApiLogging": ("enable-api-logging", _switch),
    "enableProfiling": ("enable-profiling", _switch),
    "logLevel": ("log-level", _one_of("debug", "info", "warn", "error", "fatal", "panic")),
}
_APP_FLAGS: dict[str, tuple[str, Callable[[str], str]]] = {
    "appPort": ("app-port", _port),
    "appChannelAddress": ("app-channel-address", str),
    "daprHTTPPort": ("dapr-http-port", _port),
    "daprGRPCPort": ("dapr-grpc-port", _port),
    "daprInternalGRPCPort": ("daprd-internal-grpc-port", _port),
    "metricsPort": ("metrics-port", _port),
    "profilePort": ("profile-port", _port),
    "unixDomainSocket": ("unix-domain-socket", _no_socket),
}
_DAPR_SERVICES = {
    "placementHostAddress": "placement-host-address",
    "schedulerHostAddress": "daprd-scheduler-host-address",
}
"""For these, an empty value differs from none: it turns the service off."""
_COMMON_FIELDS = (
    *(*_SHARED_FLAGS, *_DAPR_SERVICES, "resourcesPaths", "resourcesPath", "configFilePath"),
    *("runtimePath", "env", "appLogDestination", "daprdLogDestination"),
)
_APP_FIELDS = (
    *(*_COMMON_FIELDS, *_APP_FLAGS, "appID", "appDirPath", "command"),
    *("containerImage", "containerImagePullPolicy", "createService"),
)
_ONLY_IN_THE_FILE = (
    *("app-id", "config", "resources-path", "dapr-internal-grpc-port", "dapr-public-port"),
    *("daprd-grpc-address", "daprd-http-address", "tls-cert", "tls-key", "tls-ca"),
    "retired-ca",
    *(flag for flag, _ in _APP_FLAGS.values()),
)
"""Flags that cannot apply to every app."""
_COMMON = ("common",)


def read(path: Path, given: Flags) -> tuple[list[AppPlan], list[str]]:
    """Returns the apps and any warnings. Raises `ManifestError` with every problem found.

    `given` holds the command line's flags, which apply to every app and win over the file.
    """
    findings = Findings()
    if os.path.isdir(path):
        path /= "dapr.yaml"
    if path == Path("-"):
        text = decode(sys.stdin.buffer.read(files.MAX_FILE_BYTES + 1), path)
        if len(text.encode()) > files.MAX_FILE_BYTES:
            findings.refuse(Location(path), "the input is larger than 1 MiB", "Shorten it.")
            findings.raise_problems()
    else:
        text = files.read_text(path)
    document, *others = parse(text, path) or [Document(None, {(): Location(path)})]
    if others:
        findings.warn(others[0].at(), "as in Dapr, only the first document is read")
    if ignored := [f"--{name}" for name in given if name in _ONLY_IN_THE_FILE]:
        findings.warn(Location(path), f"with a run file, {', '.join(ignored)} is ignored")
    given = {name: values for name, values in given.items() if name not in _ONLY_IN_THE_FILE}
    plans = list(_Reader(document, path.absolute().parent, given, findings).plans())
    findings.raise_problems()
    return plans, findings.warnings


class _Reader:
    def __init__(self, document: Document, base: Path, given: Flags, findings: Findings) -> None:
        self._document = document
        self._base = base
        self._given = given
        self._findings = findings
        self._taken: dict[str, Location] = {}

    def plans(self) -> Iterator[AppPlan]:
        self._findings.problems += self._document.flaws
        apps = self._items("apps")
        if not 0 < len(apps) <= MAX_APPS:
            remedy = f"List 1 to {MAX_APPS} under apps, each with an appDirPath and a command."
            self._refuse(("apps",), f"this run file has {len(apps) or 'no'} apps", remedy)
            return
        self._check_keys((), ("version", "name", "common", "apps"))
        if not self._text("version"):
            self._refuse(("version",), "version is missing", "Add version: 1.")
        self._check_keys(_COMMON, _COMMON_FIELDS)
        for app in apps:
            self._check_keys(app, _APP_FIELDS)
            if not self._text(*app, "appDirPath"):
                remedy = "Give the app's directory, such as ./orders or ."
                self._refuse(app, f"{dotted(app)} has no appDirPath", remedy)
            for directory in self._paths(self._base, (*app, "appDirPath"), directories=True):
                yield self._plan(app, Path(directory))

    def _plan(self, app: KeyPath, directory: Path) -> AppPlan:
        app_id = self._text(*app, "appID") or directory.name
        try:
            check_app_id(app_id)
        except ValueError as error:
            self._refuse_value((*app, "appID"), error)
        self._claim(f"the app ID {quoted(app_id)}", (*app, "appID"))

        flags = {"app-id": [app_id], **self._flags(app), **self._manifests(app, directory)}
        flags |= {name: list(values) for name, values in self._given.items()}
        data_dir = os.path.abspath(flags.get("data-dir", [""])[-1] or directory / ".perdure")
        flags["data-dir"] = [os.path.join(data_dir, quote(app_id, safe=""))]
        env = self._env(_COMMON) | self._env(app)
        return AppPlan(
            flags={name: values for name, values in flags.items() if values},
            command=self._command(app, directory, env),
            directory=directory,
            env=env,
            app_log=self._shared(app, "appLogDestination", _destination) or FILE_AND_CONSOLE,
            sidecar_log=self._shared(app, "daprdLogDestination", _destination) or FILE,
        )

    def _flags(self, app: KeyPath) -> dict[str, list[str]]:
        flags = {}
        for key, (flag, check) in _SHARED_FLAGS.items():
            if value := self._shared(app, key, check):
                flags[flag] = [tidied(flag, value)]
        for key, (flag, check) in _APP_FLAGS.items():
            if value := self._checked((*app, key), check):
                flags[flag] = [value]
                # An app may listen on another address, and the profile port is seldom opened.
                if check is _port and key not in ("appPort", "profilePort"):
                    self._claim(f"the port {value}", (*app, key))
        for key, flag in _DAPR_SERVICES.items():
            for section in (_COMMON, app):
                if self._document.get(*section, key) is not None:
                    flags[flag] = [self._text(*section, key)]
        return flags

    def _manifests(self, app: KeyPath, directory: Path) -> dict[str, list[str]]:
        """Each comes from the app, or its `.dapr`, or `common`, or Dapr's own `.dapr`."""
        runtime = self._paths(directory, (*app, "runtimePath"))
        runtime = runtime or self._paths(self._base, (*_COMMON, "runtimePath"))
        home = dapr_home((self._given.get("runtime-path") or runtime or [""])[-1])

        def resources(base: Path, section: KeyPath) -> list[str]:
            listed = self._items(*section, "resourcesPaths")
            return self._paths(base, *listed, (*section, "resourcesPath"))

        return {
            "runtime-path": runtime,
            "resources-path": resources(directory, app)
            or _if_present(directory / ".dapr" / "resources")
            or resources(self._base, _COMMON)
            or _if_present(home / "components"),
            "config": self._paths(directory, (*app, "configFilePath"))
            or _if_present(directory / ".dapr" / "config.yaml")
            or self._paths(self._base, (*_COMMON, "configFilePath"))
            or _if_present(home / "config.yaml"),
        }

    def _command(self, app: KeyPath, directory: Path, env: dict[str, str]) -> list[str]:
        command = [self._verbatim(*word) for word in self._items(*app, "command")]
        if command:
            search = (str(directory / each) for each in os.get_exec_path({**os.environ, **env}))
            program = directory / command[0] if "/" in command[0] else command[0]
            if not shutil.which(program, path=os.pathsep.join(search)):
                self._refuse(
                    (*app, "command"),
                    f"{quoted(command[0])} is not a program that can be run from {directory}",
                    "Check its spelling and PATH, and give each argument as an item of its own.",
                )
        return command

    def _env(self, section: KeyPath) -> dict[str, str]:
        env = {name: self._verbatim(*section, "env", name) for name in self._keys(*section, "env")}
        for name in env:
            if not name or "=" in name or not name.isprintable():
                cause = f"{quoted(name)} cannot name a variable"
                self._refuse((*section, "env", name), cause, "Write each as NAME: value.")
        return env

    def _paths(self, base: Path, *fields: KeyPath, directories: bool = False) -> list[str]:
        """The absolute path in each of these fields that is set."""
        paths = []
        for at in fields:
            if written := self._text(*at):
                path = os.path.normpath(base / os.path.expanduser(written))
                if (os.path.isdir if directories else os.path.exists)(path):
                    paths.append(path)
                else:
                    cause = (
                        f"{dotted(at)}: there is no {'directory' if directories else 'path'} {path}"
                    )
                    self._refuse(at, cause, f"A relative path here starts at {base}.")
        return paths

    def _shared(self, app: KeyPath, key: str, check: Callable[[str], str]) -> str:
        common = self._checked((*_COMMON, key), check)
        return self._checked((*app, key), check) or common

    def _checked(self, at: KeyPath, check: Callable[[str], str]) -> str:
        try:
            return check(text) if (text := self._text(*at)) else ""
        except ValueError as error:
            self._refuse_value(at, error)
            return ""

    def _claim(self, what: str, at: KeyPath) -> None:
        if earlier := self._taken.get(what):
            self._refuse(at, f"{what} is already used on line {earlier.line}", "Choose another.")
        self._taken.setdefault(what, self._document.at(*at))

    def _check_keys(self, section: KeyPath, known: Collection[str]) -> None:
        """Dapr ignores a key that it does not know, so a file that has one must still run."""
        for key in self._keys(*section):
            if key in known:
                continue
            hint = f". Did you mean {meant}?" if (meant := near_miss(key, known)) else ""
            if key in _APP_FIELDS:
                hint = ". Put it in an app"
            at = (*section, key)
            self._findings.warn(
                self._document.at(*at), f"as in Dapr, {dotted(at)} is ignored{hint}"
            )

    def _text(self, *at: str | int) -> str:
        return self._verbatim(*at).strip()

    def _verbatim(self, *at: str | int) -> str:
        value = self._document.get(*at)
        if isinstance(value, str) and all(
            c != "\0" and not "\ud800" <= c <= "\udfff" for c in value
        ):
            return value
        if value is not None:
            remedy = "Put quotes around it if it starts with { or [."
            self._refuse(at, f"{dotted(at)} must be one value of plain text", remedy)
        return ""

    def _items(self, *at: str | int) -> list[KeyPath]:
        if not isinstance(self._document.get(*at), list | None):
            self._refuse(at, f"{dotted(at)} must be a list", 'Write it like ["one", "two"].')
        return self._document.items(*at)

    def _keys(self, *at: str | int) -> list[str]:
        value = self._document.get(*at)
        if not isinstance(value, dict | None):
            remedy = "Put its 'key: value' lines under it, indented."
            self._refuse(at, f"{dotted(at)} must be a mapping", remedy)
        return list(value) if isinstance(value, dict) else []

    def _refuse_value(self, at: KeyPath, error: ValueError) -> None:
        cause, _, remedy = str(error).rpartition(". ")
        self._refuse(at, f"{dotted(at)}: {cause or 'this is not allowed'}", remedy)

    def _refuse(self, at: KeyPath, cause: str, remedy: str) -> None:
        self._findings.refuse(self._document.at(*at), cause, remedy)


def _if_present(path: Path) -> list[str]:
    return [str(path)] if os.path.exists(path) else []
