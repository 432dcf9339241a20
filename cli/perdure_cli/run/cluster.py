"""Joins a run file's sidecars, so that its apps can call each other's workflows."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from perdure_cli.run.plan import AppPlan, Flags, as_arguments, namespace
from perdure_cli.run.ports import LOOPBACK, reserve_port


def form_cluster(plans: Sequence[AppPlan]) -> tuple[list[str], list[AppPlan]]:
    """Returns the arguments that start a scheduler, and the plans of sidecars that use it.

    The scheduler needs no etcd, because all that it holds is rebuilt from the state stores.
    """
    port = reserve_port()
    own: Flags = {}
    certificates: list[Flags] = [{} for _ in plans]
    signs = any(plan.signs_history() for plan in plans)
    # Without TLS, the sidecars' internal ports would be a way around the token or a policy.
    if (
        signs
        or os.environ.get("DAPR_API_TOKEN")
        or any(plan.enables_mtls() or plan.has_access_policy() for plan in plans)
    ):
        from perdure.transport.identity import SCHEDULER, Identity
        from perdure_cli.run.certificates import issue

        apps = [(Identity(namespace(), p.app_id), Path(p.flag("data-dir"), "tls")) for p in plans]
        own, *certificates = issue(
            [(SCHEDULER, apps[0][1].with_name("scheduler-tls")), *apps], signs=signs
        )
        own = {flag: value for flag, value in own.items() if flag != "retired-ca"}
    scheduler = [
        *("scheduler", "--in-memory", f"--listen-address={LOOPBACK}", f"--port={port}"),
        *("--healthz-port=0", "--metrics-port=0", "--log-level=error", *as_arguments(own)),
    ]
    joining = {
        "scheduler-host-address": [f"{LOOPBACK}:{port}"],
        "dapr-internal-grpc-listen-address": [LOOPBACK],
    }
    return scheduler, [
        replace(plan, flags={**plan.flags, **joining, **tls})
        for plan, tls in zip(plans, certificates, strict=True)
    ]
