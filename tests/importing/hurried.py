"""The `perdure` command with no quiet period. With KILL_AFTER=N, SIGKILL follows the Nth copy."""

import os
import signal

from perdure_cli.main import main
from perdure_sidecar.importing import importer, target

commit, left = target.Target.commit, int(os.environ.get("KILL_AFTER", -1))


async def commit_and_count(self, draft):
    global left
    committed = await commit(self, draft)
    left -= draft.exists
    if left == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return committed


if __name__ == "__main__":
    importer.QUIET_SECONDS = 0
    if left > 0:
        importer.AT_ONCE, target.Target.commit = 1, commit_and_count
    main()
