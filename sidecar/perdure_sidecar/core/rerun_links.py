"""How a rerun and its source know of each other.

The commit that creates a rerun records its source, and queues a notice for it. The source then
remembers the rerun, even after that has been purged.
"""

import re
from hashlib import sha256

from perdure.wire import state_pb2 as st
from perdure_sidecar.core.draft import Draft

MAX_RERUN_LINKS = 20
_SUFFIX = re.compile(r"-rerun-[0-9a-f]{12}$")
_KEPT_CHARACTERS = 100


def first_rerun_id(source_id: str, execution_id: str) -> str:
    """It depends only on the source, so two calls at the same moment cannot both create it."""
    digest = sha256(f"{source_id}\0{execution_id}".encode()).hexdigest()[:12]
    return f"{_SUFFIX.sub('', source_id)[:_KEPT_CHARACTERS]}-rerun-{digest}"


def link_to_source(draft: Draft, source: st.RerunLink) -> None:
    link = draft.header.rerun_of
    link.CopyFrom(source)
    link.at = draft.now
    notice = st.Notice(rerun=link)
    notice.rerun.instance_id = draft.id
    draft.send(st.Command(app_id=draft.policy.app_id, instance_id=link.instance_id, notice=notice))


def note_rerun(draft: Draft, rerun: st.RerunLink) -> None:
    is_source = draft.exists and draft.execution_id == rerun.source_execution_id
    if is_source and not draft.damage and rerun not in draft.header.reruns:
        draft.header.reruns.append(rerun)
        del draft.header.reruns[:-MAX_RERUN_LINKS]
