"""`perdure replay`, run in this process."""

import json

from typer.testing import CliRunner

from perdure_cli.main import app


def replay(file, command, *flags, status, env=None, stdin=None):
    done = CliRunner().invoke(
        app,
        ["replay", str(file), *flags, "--", *map(str, command)],
        env={"DAPR_API_TOKEN": None} | (env or {}),
        input=stdin,
        catch_exceptions=False,
    )
    assert done.exit_code == status, done.output
    return done


def replay_as_json(file, command, *flags, **options):
    return json.loads(replay(file, command, "-o", "json", *flags, **options).stdout)


def counts(report):
    return {outcome: count for outcome, count in report["counts"].items() if count}


def differences(report):
    """What each divergent instance expected, and what it got."""
    diverged = (each for each in report["findings"] if each["outcome"] == "diverged")
    return {each["instanceId"]: (each["expected"], each["got"]) for each in diverged}
