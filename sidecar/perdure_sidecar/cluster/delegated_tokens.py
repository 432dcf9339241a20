"""The tokens of rate-limited activities that are on their way to another replica's worker."""

from collections import deque

from perdure.wire import peers_pb2 as wire
from perdure_sidecar.cluster.hosting import Ref, from_wire
from perdure_sidecar.runtime.dispatch.rates import TokenBucket


class DelegatedTokens:
    """Keeps each token reserved until the host has sent its activity. Each link has one.

    The owner pays for a delegated activity, since its queue is what asks the scheduler for a share
    of the rate. So a host needs no share, and may be of a release that knows no rates.
    """

    def __init__(self) -> None:
        self.unoffered: deque[TokenBucket | None] = deque()
        """One for each activity that the link has yet to offer, in the same order."""
        self._offered: list[tuple[int, Ref, TokenBucket]] = []

    def offered(self, offers_before: int, ref: Ref, bucket: TokenBucket) -> None:
        self._offered.append((offers_before, ref, bucket))

    def settle(self, report: wire.HostReport) -> None:
        if not self._offered:
            return
        offered, self._offered = self._offered, []
        unsent, declined = set(map(from_wire, report.unsent)), set(map(from_wire, report.declined))
        for offers_before, ref, bucket in offered:
            if offers_before >= report.received or ref in unsent:
                self._offered.append((offers_before, ref, bucket))
            elif ref in declined:
                bucket.refund()
            else:
                bucket.spend()

    def settle_all(self) -> None:
        """The stream has ended, so whatever was offered on it has to count as sent."""
        for bucket in filter(None, self.unoffered):
            bucket.refund()
        for _, _, bucket in self._offered:
            bucket.spend()
        self.unoffered, self._offered = deque(), []
