"""`make test-full` runs every combination at full size. `make test` runs a sample of them."""

import os

FULL = os.environ.get("PERDURE_TEST_FULL") == "1"


def sized(*, usual, full):
    return full if FULL else usual
