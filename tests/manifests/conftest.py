import textwrap

import pytest

from perdure.manifests import ManifestError, load_app


class Files:
    """A directory of manifests, and the app `orders` that loads them."""

    def __init__(self, root):
        self.root = root
        self.resources = root / "resources"
        self.resources.mkdir()
        self.configs = []
        self.environ = {}

    def write(self, name, content):
        path = self.root / name
        if isinstance(content, str):
            content = textwrap.dedent(content).lstrip("\n").encode()
        path.write_bytes(content)
        return path

    def config_file(self, content):
        self.configs.append(self.write(f"config{len(self.configs)}.yaml", content))
        return self

    def config(self, spec):
        """`spec` starts on line 5."""
        head = "apiVersion: dapr.io/v1alpha1\nkind: Configuration\nmetadata: {name: c}\nspec:\n"
        return self.config_file(head + textwrap.indent(textwrap.dedent(spec).lstrip("\n"), "  "))

    def resource(self, content, name="resource"):
        self.write(f"resources/{name}.yaml", content)
        return self

    def component(self, kind, *items, name="store", top=""):
        """`items` start on line 7."""
        return self.resource(
            f"apiVersion: dapr.io/v1alpha1\nkind: Component\nmetadata: {{name: {name}}}\nspec:\n"
            f"  type: {kind}\n  metadata:\n" + "".join(f"  - {item}\n" for item in items) + top,
            name,
        )

    def store(self, *items, kind="state.in-memory", **others):
        return self.component(kind, *items, '{name: actorStateStore, value: "true"}', **others)

    def load(self, **options):
        return load_app(
            self.configs,
            [self.resources],
            app_id="orders",
            namespace="shop",
            environ=self.environ,
            **options,
        )

    def refusal(self, **options):
        with pytest.raises(ManifestError) as caught:
            self.load(**options)
        assert all(problem.cause and problem.remedy for problem in caught.value.problems)
        return str(caught.value).replace(f"{self.root}/", "")


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)
