"""`perdure workflow`, run in this process against one sidecar, as an operator would use it."""

import json
import re
import shlex

from typer.testing import CliRunner

from perdure_cli.main import app
from tests.support.servers import HOST


class Commands:
    def __init__(self, sidecar):
        self._address = f"--address={HOST}:{sidecar.http_port}"

    def __call__(self, *arguments, status=0):
        done = CliRunner().invoke(
            app,
            ["workflow", *map(str, arguments), self._address],
            env={"DAPR_API_TOKEN": None},
            catch_exceptions=False,
        )
        assert done.exit_code == status, done.output
        return done

    def json(self, *arguments):
        return json.loads(self(*arguments, "-o", "json").stdout)

    def advised(self, verb, instance_id):
        """The arguments of the first such command that `explain` names."""
        text = self("explain", instance_id).stdout
        found = re.search(rf"`perdure workflow ({verb} [^`]*)`", text)
        assert found, text
        return shlex.split(found[1])
