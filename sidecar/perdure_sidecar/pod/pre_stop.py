"""The sidecar container's preStop hook: `python -m perdure_sidecar.pod.pre_stop SOCKET`.

It starts the drain, and returns when that is over. The sidecar hands out work until this has
connected, so it imports next to nothing.
"""

import socket
import sys
from contextlib import suppress

if __name__ == "__main__":
    # A sidecar that does not listen yet, or has gone, has nothing to drain.
    with suppress(FileNotFoundError, ConnectionError), socket.socket(socket.AF_UNIX) as sidecar:
        sidecar.connect(sys.argv[1])
        sidecar.recv(1)
