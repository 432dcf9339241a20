import pytest

from e2e.conformance.apps import PATHS, SDKS, Gate, running

COLUMNS = [f"{sdk}-{path}" for sdk in SDKS for path in PATHS]


def pytest_configure(config):
    config.addinivalue_line("markers", "sdks(*names): the SDKs that have what a case needs")


def pytest_generate_tests(metafunc):
    if "column" in metafunc.fixturenames:
        metafunc.parametrize("column", COLUMNS, indirect=True, scope="module")


def pytest_collection_modifyitems(items):
    def applies(item):
        marker = item.get_closest_marker("sdks")
        return not marker or item.callspec.params["column"].split("-")[0] in marker.args

    items[:] = filter(applies, items)


@pytest.fixture(scope="module")
def column(request):
    """An SDK and a path."""
    return request.param.split("-")


@pytest.fixture(scope="module")
def app(column, tmp_path_factory):
    with running(*column, tmp_path_factory.mktemp("-".join(column))) as app:
        yield app


@pytest.fixture
def gates(tmp_path):
    """Two gates, opened afterwards so that a failure leaves no activity behind."""
    gates = [Gate(tmp_path / name) for name in ("first", "second")]
    yield gates
    for gate in gates:
        gate.open()


def pytest_terminal_summary(terminalreporter):
    """Prints a table, with a dash where a case was not run."""
    rows = {}
    for outcome, word in (("passed", "pass"), ("failed", "FAIL"), ("error", "FAIL")):
        for report in terminalreporter.getreports(outcome):
            name, _, column = report.head_line.removesuffix("]").partition("[")
            if column in COLUMNS:
                case = name.removeprefix("test_").replace("_", " ").replace("mib", "MiB")
                rows.setdefault((*report.location[:2], case), {})[column] = word
    table = [["Case", *COLUMNS]] + [
        [row[-1], *(rows[row].get(column, "-") for column in COLUMNS)] for row in sorted(rows)
    ]
    widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
    terminalreporter.section("conformance")
    for cells in table:
        terminalreporter.line("  ".join(map(str.ljust, cells, widths)).rstrip())
