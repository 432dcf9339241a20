"""What an export does when the sidecar's answers change under it."""

import pytest

from perdure_cli.client import Client, Refused
from perdure_cli.workflow import export
from perdure_cli.workflow.flags import Filters

IDS = [f"order-{number}" for number in range(20)]


class Scripted(Client):
    """Lists `IDS`, and refuses each one that `codes` names. `down` then refuses listings too."""

    def __init__(self, codes, down=False):
        self._codes, self._down, self.asked = codes, down, []

    async def get(self, route, **parameters):
        if route == "instances":
            if self._down and self.asked:
                raise Refused("ERR_NO_ANSWER", "The sidecar gave no answer.")
            return {"instances": [{"id": each} for each in IDS], "next": None}
        self.asked.append(instance_id := parameters["id"])
        if code := self._codes.get(instance_id):
            raise Refused(code, "Refused.")
        return {"instanceId": instance_id}


async def test_a_workflow_that_is_purged_meanwhile_is_named_and_is_no_error(capsys):
    await export.write(Scripted({"order-3": "ERR_INSTANCE_ID_NOT_FOUND"}), Filters(), 0)

    written = capsys.readouterr()
    assert len(written.out.splitlines()) == len(IDS) - 1
    assert "Skipped order-3, which has been purged" in written.err


async def test_an_outage_ends_it_early_and_says_that_the_file_is_incomplete():
    client = Scripted(dict.fromkeys(IDS[4:], "ERR_NO_ANSWER"), down=True)

    with pytest.raises(Refused, match="incomplete, with 4 workflows"):
        await export.write(client, Filters(), 0)
    assert client.asked == IDS[:8]


async def test_a_sidecar_without_the_route_is_told_to_upgrade():
    with pytest.raises(Refused, match="cannot export histories"):
        await export.write(Scripted(dict.fromkeys(IDS, "ERR_NOT_FOUND")), Filters(), 0)
