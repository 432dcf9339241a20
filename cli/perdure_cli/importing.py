"""`perdure import dapr`."""

import os
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.text import Text

from perdure import logs
from perdure_cli.groups import group
from perdure_cli.server_flags import checked, file_option, tls_files
from perdure_cli.sidecar import check_app_id, check_data_dir, read_namespace
from perdure_cli.terminal import clipped, counted, note, print_table, say

if TYPE_CHECKING:
    from perdure.manifests import App, ResolvedComponent
    from perdure_sidecar.core.policy import Policy
    from perdure_sidecar.importing.importer import Tally
    from perdure_sidecar.signing.signer import Signer

commands = group("import", "Copy workflows from another runtime.")

_LONGEST_ID = 1024
_OTHER_SOURCE = "If daprd wrote to another Component, name it with --from."


@commands.command()
def dapr(
    app_id: Annotated[
        str, typer.Option("--app-id", "-a", metavar="ID", help="The app whose workflows to copy.")
    ],
    resources_path: Annotated[
        list[Path],
        typer.Option(
            *("--resources-path", "--components-path"),
            metavar="DIR",
            readable=False,
            help="A directory of Components. May be repeated.",
        ),
    ],
    source: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="COMPONENT",
            help="The state store that daprd wrote to.  [default: the actor state store]",
        ),
    ] = None,
    config: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            readable=False,
            help="The sidecar's Configuration, for offload and retention. Repeat to overlay.",
        ),
    ] = None,
    data_dir: Annotated[
        str, typer.Option(metavar="DIR", help="Where state goes if no Component takes it.")
    ] = ".perdure",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Read and convert everything, and write nothing.")
    ] = False,
    tls_cert: Annotated[Path | None, file_option("The app's certificate, if it signs.")] = None,
    tls_key: Annotated[Path | None, file_option("Its private key.")] = None,
    tls_ca: Annotated[Path | None, file_option("The CA that issued it.")] = None,
    retired_ca: Annotated[Path | None, file_option("Earlier CAs, as the sidecar has them.")] = None,
) -> None:
    """Copy the workflows that daprd stored, running or finished, into Perdure's store.

    Stop daprd first. Dapr's rows are only read, and the command can be run again at any time.
    NAMESPACE sets the namespace.
    """
    import uvloop

    from perdure.clock import SystemClock
    from perdure.manifests import ManifestError, load_app
    from perdure.manifests.schema.configuration import HISTORY_SIGNING
    from perdure.transport import Identity
    from perdure_sidecar.core.errors import PayloadUnavailable
    from perdure_sidecar.importing.importer import SourceChanging
    from perdure_sidecar.importing.sources.protocol import NoDaprState
    from perdure_sidecar.options import BadOption, load_signer, policy_for
    from perdure_sidecar.stores.protocol import StoreUnavailable, StoreUnusable

    checked("--app-id", check_app_id, app_id)
    namespace = read_namespace()
    checked("--data-dir", check_data_dir, data_dir)
    logs.configure("warn", as_json=False)
    try:
        app = load_app(
            config or (),
            resources_path,
            app_id=app_id,
            namespace=namespace,
            environ=os.environ,
            beside_daprd=True,
        )
        for warning in app.warnings:
            note(f"Warning: {warning}")
        component = checked("--from", _source, app, source)
        policy = policy_for(app_id, namespace, app.configuration, os.environ)
        files, signer = tls_files(tls_cert, tls_key, tls_ca), None
        if app.configuration.enabled(HISTORY_SIGNING) and not dry_run:
            signer = load_signer(files, retired_ca, Identity(namespace, app_id), SystemClock())
        tally = uvloop.run(_import(app, component, policy, signer, Path(data_dir), dry_run))
    except NoDaprState as error:
        raise _failure(f"{error} {_OTHER_SOURCE}") from None
    except (BadOption, ManifestError, StoreUnusable, SourceChanging) as error:
        raise _failure(str(error)) from None
    except (StoreUnavailable, PayloadUnavailable) as error:
        raise _failure(f"{error}\nThe import has stopped. Run it again to go on.") from None
    _summarize(tally, dry_run)
    if tally.failed:
        raise typer.Exit(1)


def _source(app: "App", name: str | None) -> "ResolvedComponent":
    component = app.state_store if name is None else app.blob_stores.get(name)
    if isinstance(component, str):
        raise ValueError(f"that Component cannot be used: {component}")
    if component:
        return component
    if name is None:
        raise ValueError(
            "no Component of this app is marked actorStateStore. Name the one that daprd wrote to."
        )
    raise ValueError(
        f"this app has no state store {name!r} in SQLite, PostgreSQL or Redis. Check the "
        "Component's name and scopes, and --resources-path."
    )


async def _import(
    app: "App",
    component: "ResolvedComponent",
    policy: "Policy",
    signer: "Signer | None",
    data_dir: Path,
    dry_run: bool,
) -> "Tally":
    from perdure.clock import SystemClock
    from perdure.metrics import Registry
    from perdure_sidecar.importing.importer import Importer
    from perdure_sidecar.importing.sources.opening import open_source
    from perdure_sidecar.importing.target import Target
    from perdure_sidecar.payloads.opening import ComponentBlobStores, protect
    from perdure_sidecar.runtime.skipping.clock import clock_for
    from perdure_sidecar.signing.store import SignedStore
    from perdure_sidecar.stores.checking import CheckedStore
    from perdure_sidecar.stores.memory import MemoryStore
    from perdure_sidecar.stores.opening import open_store
    from perdure_sidecar.stores.protocol import StoreUnusable

    clock, into, store = SystemClock(), app.state_store, None
    app_id, namespace = policy.app_id, policy.namespace
    async with AsyncExitStack() as stack:
        # First, since opening the target would create a database that a mistyped path names.
        source = await open_source(component)
        stack.push_async_callback(source.close)
        blob_stores = ComponentBlobStores(
            app, data_dir=data_dir, namespace=namespace, app_id=app_id, clock=clock
        )
        stack.push_async_callback(blob_stores.close)
        if not dry_run:
            store = await open_store(
                into.type if into else None,
                into.metadata if into else {},
                version=into.version if into else "v1",
                data_dir=data_dir,
                namespace=namespace,
                app_id=app_id,
            )
            stack.push_async_callback(store.close)
            if isinstance(store, MemoryStore):
                raise StoreUnusable(
                    "The actor state store is in memory, so it would lose what is imported. Use "
                    "an SQLite file, PostgreSQL or Redis."
                )
            if signer:
                lenient = app.configuration.spec.workflow.allow_unsigned_state
                store = SignedStore(
                    store, signer, clock, Registry(), allows_unsigned=lambda: lenient
                )
            store = protect(CheckedStore(store, clock, Registry()), into)
            await clock_for(store, clock, skip_time=False)  # It refuses a store that is for tests.
            if offload := app.configuration.offload:
                await blob_stores.check(offload)
        with _Bar() as bar:
            tally = await Importer(source, Target(store, blob_stores, policy, clock), bar).run()
        if not (tally.copied or tally.skipped or tally.failed):
            note(
                f"Warning: {source.where} has no workflow of app {app_id!r} in the namespace "
                f"{namespace!r}. Check --app-id and NAMESPACE. {_OTHER_SOURCE}"
            )
        return tally


class _Bar(Progress):
    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        super().__init__(*columns, console=console, transient=True, disable=not console.is_terminal)

    def begin(self, stage: str, total: int | None) -> None:
        for earlier in self.task_ids:
            self.remove_task(earlier)
        self.add_task(stage, total=total)

    def done(self, count: int) -> None:
        self.advance(self.task_ids[0], count)

    def failed(self, instance_id: str, problem: str) -> None:
        line = f"Not imported: {clipped(instance_id, _LONGEST_ID)!r}. {problem}"
        self.console.print(Text(logs.printable(line)), soft_wrap=True)


def _summarize(tally: "Tally", dry_run: bool) -> None:
    if tally.copied:
        rows = [{"status": s.name, "count": f"{n:,}"} for s, n in sorted(tally.copied.items())]
        print_table({"STATUS": "status", "COUNT": "count"}, rows)
    copied = counted(tally.copied.total(), "workflow")
    say(f"Would import {copied}. Nothing was written." if dry_run else f"Imported {copied}.")
    for reason, count in tally.skipped.items():
        say(f"Skipped {count:,}: {reason}.")
    if tally.related_apps:
        apps = ", ".join(sorted(tally.related_apps))
        note(f"These workflows involve other apps. Import those before you start any: {apps}.")
    if tally.signed:
        signed = counted(tally.signed, "workflow")
        note(f"Warning: the signatures of {signed} are neither checked nor kept.")
    if tally.failed:
        note(f"Error: {counted(tally.failed, 'workflow')} could not be imported. See above.")


def _failure(message: str) -> typer.Exit:
    for line in message.split("\n"):
        note(f"Error: {line}")
    return typer.Exit(1)
