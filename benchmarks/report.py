"""Results as tables for the terminal, and as JSON."""

from dataclasses import asdict

from rich import box
from rich.table import Table
from rich.text import Text

from benchmarks.results import figure

VERDICTS = {True: "[green]met", False: "[red]MISSED", None: ""}


def figures_table(figures):
    columns = list(dict.fromkeys(column for line in figures.values() for column in line))
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        table.add_column(column, justify="right", max_width=12)
    for name, line in figures.items():
        table.add_row(name, *(figure(line[each]) if each in line else "" for each in columns))
    return table


def targets_table(results):
    table = Table("Row", "", "Median", "Range", "Target", "", box=box.SIMPLE_HEAD, pad_edge=False)
    for row, result in results.items():
        if result.failure:
            table.add_row(row, Text(result.failure), "", "", "", "[red]FAILED")
        for check in result.checks:
            least, most = figure(min(check.samples)), figure(max(check.samples))
            table.add_row(
                row,
                check.name,
                figure(check.value),
                "" if least == most else f"{least} to {most}",
                f"{check.relation} {check.bound:,g}" if check.relation else "",
                VERDICTS[check.met],
            )
    return table


def as_json(result):
    checks = [asdict(check) | {"value": check.value, "met": check.met} for check in result.checks]
    return asdict(result) | {"checks": checks}
