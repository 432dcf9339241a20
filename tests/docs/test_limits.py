"""The table of limits gives the figures that the code enforces."""

import re
from pathlib import Path

import pytest

from perdure import delivery, logs, metrics, status_ports
from perdure.limits import MAX_CALLED_APPS
from perdure.manifests import delivered
from perdure.manifests.schema import access_policy
from perdure.manifests.source import documents, files
from perdure.transport import protocol
from perdure_cli.replay import lines
from perdure_sidecar.api import bodies, long_polls, metadata, workflows
from perdure_sidecar.api.grpc.native import connection
from perdure_sidecar.api.grpc.native.requests import (
    ARRIVAL_TIMEOUT_SECONDS,
    BUDGET_BYTES,
    MAX_WAITING,
)
from perdure_sidecar.api.management import requests
from perdure_sidecar.core import (
    cron,
    intake,
    limits,
    order,
    room,
    schedule_ids,
    schedule_index,
    schedules,
    slots,
)
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.retention import MAX_SKIPPED
from perdure_sidecar.importing import rows
from perdure_sidecar.runtime.commands.schedules import MAX_PAGE_BYTES
from perdure_sidecar.runtime.dispatch import admission, large_answers, workers
from perdure_sidecar.runtime.reconcile import sweep
from perdure_sidecar.runtime.settings import Settings
from perdure_sidecar.runtime.skipping import skipper
from perdure_sidecar.tracing import execution, export

PAGE = Path(__file__).resolve().parents[2] / "docs/reference/limits.md"
UNITS = {"": 1, " KiB": 1 << 10, " MiB": 1 << 20}

# How each row begins, and the figures of its second column.
FIGURES = {
    "A start, event,": [Policy("app").max_request_size],
    "An instance ID,": [limits.MAX_NAME_BYTES],
    "The instance ID of a start": [workflows.MAX_ID_BYTES],
    "The ID of another app": [limits.MAX_APP_ID_BYTES],
    "The reason for a suspend": [limits.MAX_REASON_BYTES],
    "A trace context": [limits.MAX_TRACE_BYTES],
    "The statuses in a filter": [limits.MAX_CHOICES],
    "A continuation token": [intake.CONTINUATION_TOKEN.most],
    "The instance IDs in one page": [limits.MAX_LISTED_ID_BYTES],
    "Metadata attributes": [metadata.MAX_ATTRIBUTES, metadata.MAX_ATTRIBUTE_BYTES],
    "The schedules of one app": [schedule_index.MAX_SCHEDULES],
    "A schedule's name": [schedule_ids.MAX_NAME_CHARACTERS],
    "A schedule's expression": [limits.MAX_EXPRESSION_BYTES],
    "A schedule's input": [limits.MAX_SCHEDULE_INPUT_BYTES],
    "The period of `@every`": [cron.SHORTEST_PERIOD_SECONDS],
    "A schedule's starts": [schedules.MAX_UNDELIVERED],
    "The schedules in one page": [MAX_PAGE_BYTES],
    "The bodies being served": [bodies.MAX_HELD_BYTES],
    "Requests that are waiting in that way": [bodies.MAX_WAITING],
    "The time for such a body": [bodies.READ_TIMEOUT_SECONDS],
    "The strings, commas": [requests.MAX_JSON_TOKENS, requests.MAX_OUTPUT_TOKENS],
    "The messages over 60 KiB": [BUDGET_BYTES],
    "Requests, or relayed calls": [MAX_WAITING],
    "A pause inside such a message": [ARRIVAL_TIMEOUT_SECONDS],
    "The open calls of one connection": [connection.MAX_STREAMS],
    "An error's message": [limits.MAX_REASON_BYTES],
    "The messages and stack traces": [limits.MAX_FAILURE_BYTES],
    "An error and its nested causes": [limits.MAX_FAILURE_DEPTH],
    "A child's instance ID": [limits.MAX_NAME_BYTES],
    "Any other name or ID": [limits.MAX_NAME_BYTES],
    "A custom status": [limits.MAX_CUSTOM_STATUS_BYTES],
    "A detached workflow's tags": [limits.MAX_TAG_BYTES],
    "The actions of one turn": [limits.MAX_ACTIONS],
    "The patches or": [limits.MAX_LIST_ITEMS],
    "The completion token": [limits.MAX_TOKEN_BYTES],
    "Its unread events": [room.MAX_INBOX_EVENTS, room.MAX_INBOX_BYTES],
    "Its unread outcomes": [room.MAX_OUTCOME_BYTES, room.SMALL_OUTCOME_BYTES],
    "Its undelivered requests": [room.MAX_OUTBOX_BYTES],
    "Workflows that are kept in memory": [Settings(Policy("app")).cache_bytes],
    "What one turn takes": [order.MAX_EVENTS_PER_TURN, order.MAX_BYTES_PER_TURN],
    "Workers' answers of over": [large_answers.MAX_UNSTORED_BYTES],
    "Turns that are waiting": [admission.MAX_WAITING_TURNS],
    "First turns that are waiting": [admission.MAX_WAITING_TURNS],
    "Turns that one worker": [workers.TURN_WINDOW],
    "Workflows that are waiting": [admission.MAX_UNSTARTED, admission.LONGEST_WAIT],
    "The queue of one": [slots.WINDOW],
    "Calls that are waiting": [long_polls.MAX_OPEN],
    "Queued work, behind which": [sweep.MAX_BACKLOG],
    "One message to another sidecar": [protocol.MAX_MESSAGE_BYTES],
    "The apps for which one sidecar": [MAX_CALLED_APPS],
    "The series of one metric": [metrics.MAX_SERIES],
    "Further series": [metrics.MAX_OVERFLOW_SERIES],
    "A label's value": [metrics.MAX_LABEL_CHARACTERS],
    "Scrapes of one process": [status_ports.MAX_SCRAPES],
    "The time for one scrape": [status_ports.SCRAPE_TIMEOUT_SECONDS],
    "A name, an ID or an error's type": [execution.MAX_TEXT],
    "The events listed in one span": [execution.MAX_NOTES],
    "Spans that are waiting": [export.MAX_QUEUED],
    "The events listed in all": [export.MAX_QUEUED_NOTES],
    "One field of a log line": [logs.MAX_FIELD_CHARACTERS],
    "How far the clock": [MAX_SKIPPED // (365 * 86400 * 10**6)],
    "The real time that one advance": [skipper.ADVANCE_TIMEOUT_SECONDS],
    "A file of manifests": [
        *(files.MAX_FILE_BYTES, documents.MAX_DOCUMENTS),
        *(documents.MAX_VALUES, documents.MAX_DEPTH),
    ],
    "A `WorkflowAccessPolicy`": [
        *(access_policy.MAX_ENTRIES, access_policy.MAX_REQUIRED_EVENTS),
        access_policy.LONGEST_NAME,
    ],
    "An app's access policies": [delivered.MAX_VALUES, delivery.MAX_POLICY_BYTES],
    "A line of an export": [lines.MAX_LINE_CHARACTERS],
    "An instance that is imported": [rows.MAX_EVENTS, limits.MAX_NAME_BYTES],
}


@pytest.mark.parametrize(("beginning", "expected"), FIGURES.items(), ids=list(FIGURES))
def test_a_row_gives_the_figures_of_the_code(beginning, expected):
    [row] = [line for line in PAGE.read_text().splitlines() if line.startswith(f"| {beginning}")]
    found = re.findall(r"(\d+(?:,\d{3})*)( [KM]iB|)", row.split("|")[2])

    assert [int(digits.replace(",", "")) * UNITS[unit] for digits, unit in found] == expected


def test_every_limit_on_input_has_a_row():
    compared = set(re.findall(r"\blimits\.(MAX_\w+)", Path(__file__).read_text()))

    assert {name for name in vars(limits) if name.startswith("MAX_")} == compared
