"""`perdure`, with its main thread under cProfile from SIGUSR1 to its exit.

Usage: python -m benchmarks.profiled FILE ARGUMENT...
"""

import cProfile
import signal
import sys

from perdure_cli.main import main

if __name__ == "__main__":
    path, profile = sys.argv.pop(1), cProfile.Profile()
    signal.signal(signal.SIGUSR1, lambda *_: profile.enable())
    try:
        main()
    finally:
        profile.dump_stats(path)
