"""Says how far a terminate or a purge reaches: the children it takes, and the parents it fails."""

from typing import NamedTuple, TypeAlias

from perdure_cli.client import Client, Json, Refused
from perdure_cli.terminal import counted, note
from perdure_cli.workflow.bulk import Chosen, read_each, some_of

_Key: TypeAlias = tuple[str, str]
"""An app ID and an instance ID."""


class Ending(NamedTuple):
    """A terminate or a purge with its flags. `announce` is its `bulk.Action.prepare`."""

    route: str
    recursive: bool
    force: bool = False

    async def announce(self, client: Client, chosen: list[Chosen]) -> list[Chosen]:
        selected, children, parents = set[_Key](), set[_Key](), set[_Key]()
        uncounted = 0
        for each, family in zip(chosen, await read_each(client, "family", chosen), strict=True):
            if isinstance(family, Refused):
                uncounted += family.code != "ERR_INSTANCE_ID_NOT_FOUND"
            elif self._applies_to(family):
                uncounted += not family["complete"]
                selected.add((family["appId"], each.id))
                children.update(map(_key, filter(self._takes, family["descendants"])))
                if family["waitingParent"]:
                    parents.add(_key(family["waitingParent"]))
        children -= selected
        parents -= selected | children
        if children or len(selected) > 1:
            total = counted(len(selected) + len(children), "workflow")
            parts = f": {len(selected):,} selected, and {len(children):,} of their children"
            note(f"This {self.route}s {total}{parts if children else ''}.")
        if parents:
            note(
                f"{counted(len(parents), 'parent')} will see a child fail, and may fail too: "
                f"{some_of(instance_id for _, instance_id in parents)}"
            )
        if uncounted:
            note(f"The relatives of {counted(uncounted, 'workflow')} could not all be counted.")
        return chosen

    def _applies_to(self, family: Json) -> bool:
        if self.route == "terminate":
            return not family["finished"]
        below = family["descendants"] if self.recursive else []
        may_go = family["finished"] or family["stalled"]
        return self.force or (may_go and all(child["finished"] for child in below))

    def _takes(self, child: Json) -> bool:
        is_affected = not child["finished"] if self.route == "terminate" else child["started"]
        return self.recursive and is_affected


def _key(relative: Json) -> _Key:
    return relative["appId"], relative["id"]
