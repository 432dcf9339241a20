"""The internal links in memory, for simulation: on the event loop's clock, and seeded.

    network = Network(Random(seed))
    transport = network.host("scheduler-0", SCHEDULER)
    await transport.serve("scheduler-0:50006", handlers)

Handlers run in the `contextvars` context of `serve`. Messages travel in the one in which the
network was made, so pausing a process does not hold up what it has already sent.
"""

from tests.support.memory_transport.host import Host
from tests.support.memory_transport.network import Network
from tests.support.memory_transport.wires import Fate

__all__ = ["Fate", "Host", "Network"]
