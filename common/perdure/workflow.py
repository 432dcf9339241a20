"""For the authors of workflows. It imports nothing else of Perdure, and no SDK."""

from datetime import timedelta
from typing import Any

SUGGESTION_EVENT = "perdure.continue-as-new-suggested"
"""The sidecar adds it to a history once, in the first turn past `historySize.suggestRatio`."""

_REMEMBERED = "_perdure_continue_as_new_suggested"


def continue_as_new_suggested(ctx: Any) -> bool:
    """Whether this workflow's history is large enough that it should continue as new.

    `ctx` is the workflow's `DaprWorkflowContext`. Call it without `yield`, as often as you like:
    it adds nothing to history, and a replay gets the same answers. Under daprd it is always false.
    """
    if not getattr(ctx, _REMEMBERED, False):
        event = ctx.wait_for_external_event(SUGGESTION_EVENT, timeout=timedelta(0))
        setattr(ctx, _REMEMBERED, event.is_complete and not event.is_failed)
    return bool(getattr(ctx, _REMEMBERED))
