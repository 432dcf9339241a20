from typer.testing import CliRunner

from perdure_cli.main import app


def run(*paths, **options):
    return CliRunner(**options).invoke(app, ["validate", *map(str, paths)], catch_exceptions=False)


def test_it_shows_what_was_understood_and_no_value(files):
    files.config("""
        features: [{name: WorkflowsFastPath, enabled: "yes"}]
        workflow:
          maxConcurrentWorkflowInvocations: ${LIMIT}
          activityConcurrencyLimits: [{name: Mail, maxConcurrent: ${LIMIT}}]
          stateRetentionPolicy: {anyTerminal: 168h, completed: 90s}
    """).store(
        "{name: connectionString, value: password=s3cret}",
        "{name: password, secretKeyRef: {name: absent}}",
        kind="state.postgres",
        top="auth: {secretStore: vault}",
    )
    result = run(*files.configs, files.resources, env={"LIMIT": "5"})
    assert result.exit_code == 0
    assert result.output.replace(f"{files.root}/", "").splitlines() == [
        "config0.yaml: Configuration c",
        "  features: WorkflowsFastPath",
        "  fast path: off under global or per-name limits without WorkflowsFastPathWithLimits",
        "  workflow limits: 5 per sidecar",
        "  activity limits: 5 for Mail",
        "  retention: completed 90s, failed 168h, terminated 168h",
        "resources/store.yaml: Component store",
        "  workflow state store: state.postgresql v1",
        "  apps: all",
        "  settings: actorStateStore, connectionString, password (secret absent)",
        "No problems found.",
    ]


def test_problems_exit_with_1(files):
    files.config("workflows: {}")
    result = run(*files.configs, files.root / "gone.yaml")
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.replace(f"{files.root}/", "").splitlines() == [
        "config0.yaml:5: spec.workflows is not a known key. Did you mean workflow?",
        "gone.yaml: cannot be read (No such file or directory). Check the path.",
    ]


def test_nothing_to_check_is_not_a_pass(files):
    assert "holds no .yaml" in run(files.resources).stderr
    assert "has no kind" in run(files.write("notes.yaml", "a: 1")).stderr


def test_two_stores_clash_only_if_an_app_would_load_both(files):
    files.store(name="a", top="scopes: [a]").store(name="b", top="scopes: [b]")
    assert run(files.resources).exit_code == 0
    assert "Mark only one" in run(files.store(name="all").resources).stderr


def test_text_from_a_file_stays_text_in_any_terminal(files):
    files.store(name=r'"[bold]\e[31m\u65e5"')
    assert r"Component [bold]\u001b[31m\u65e5" in run(files.resources, charset="latin-1").output
