"""The README's Kubernetes steps, which the `quick_start` fixture runs as they are written."""

import re

from e2e.cluster import Namespace, container_names


def test_the_steps_end_with_two_replicas_finishing_an_order_on_postgresql(quick_start):
    default = Namespace("default")

    order = re.search(r'Order (\S+) is COMPLETED: "paid \$1580, shipped 3 items"', quick_start)

    assert order, quick_start
    pods = default.wait_for_pods("orders", 2)
    assert [container_names(pod) for pod in pods] == [["daprd", "app"]] * 2
    query = "select encode(instance_id, 'escape') from perdure_instances"
    assert order[1] in default.kubectl("exec", "postgres-0", "--", "psql", "-c", query)
