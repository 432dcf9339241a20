import pytest

from e2e.conformance.apps import HERE


@pytest.mark.parametrize(
    "file",
    ["js/suggestion.js", "go/suggestion.go", "java/src/main/java/conformance/Suggestion.java"],
)
def test_the_docs_show_the_code_that_is_tested(file):
    assert (
        f"\n{(HERE / file).read_text()}```"
        in (HERE.parents[1] / "docs/reference/sdks.md").read_text()
    )
