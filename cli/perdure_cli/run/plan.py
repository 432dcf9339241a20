"""What `perdure run` is to start for one app."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from perdure.manifests import Configuration

Flags: TypeAlias = Mapping[str, Sequence[str]]
"""The values of each flag, in order, by its name without dashes. A switch is "true" or "false"."""

CONSOLE, FILE, FILE_AND_CONSOLE = "console", "file", "fileAndConsole"
"""Where a log goes, in the words of a run file."""


@dataclass(frozen=True, slots=True, kw_only=True)
class AppPlan:
    """One app, with the flags of its sidecar and of its daprd.

    The command line describes one, and a run file several. The supervisor runs them.
    """

    flags: Flags
    command: Sequence[str]
    """Empty if only the sidecar is to run."""
    directory: Path = Path()
    """The working directory of the app, its sidecar and its daprd."""
    env: Mapping[str, str] = field(default_factory=dict)
    """For the app alone."""
    daprd: str | None = None
    """The daprd to start beside the sidecar."""
    daprd_is_optional: bool = False
    """Nobody asked for it, so the app goes on without it if it cannot start."""
    app_log: str = CONSOLE
    sidecar_log: str = CONSOLE
    """For daprd's log too."""

    @property
    def app_id(self) -> str:
        return self.flag("app-id")

    @property
    def log_directory(self) -> Path:
        return self.directory / ".dapr" / "logs"

    def flag(self, name: str, default: str = "") -> str:
        """The last of a repeated flag wins."""
        return self.flags.get(name, [default])[-1]

    def paths(self, name: str) -> list[Path]:
        return [Path(value) for value in self.flags.get(name, ()) if value]

    def enables_mtls(self) -> bool:
        configuration = self._configuration()
        return configuration is not None and configuration.spec.mtls.enabled

    def signs_history(self) -> bool:
        configuration = self._configuration()
        return configuration is not None and configuration.enabled("WorkflowHistorySigning")

    def _configuration(self) -> "Configuration | None":
        if not self.paths("config"):
            return None
        from perdure.manifests import ManifestError, load_configuration

        with suppress(ManifestError):  # The sidecar reports it, and the run ends.
            return load_configuration(self.paths("config"), os.environ, beside_daprd=True)
        return None

    def has_access_policy(self) -> bool:
        from perdure.manifests.checks.access_policies import in_files
        from perdure.manifests.problems import Findings
        from perdure.manifests.source.files import find

        findings = Findings()  # The sidecar reports them, and the run ends.
        found = in_files(
            self.paths("config"),
            find(self.paths("resources-path"), findings),
            findings,
            app_id=self.app_id,
            namespace=namespace(),
            environ=os.environ,
        )
        return bool(found.valid)


def namespace() -> str:
    return os.environ.get("NAMESPACE") or "default"


def as_arguments(flags: Flags) -> list[str]:
    return [f"--{name}={value}" for name, values in flags.items() for value in values]


def tidied(name: str, value: str) -> str:
    """Rewrites the values that `dapr run` takes and the sidecar does not."""
    if name.endswith("-port") and value == "-1":
        return "0"
    return "fatal" if (name, value) == ("log-level", "panic") else value
