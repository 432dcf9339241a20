"""A short run of the fuzzer. `make fuzz` is the long one."""

from collections import Counter
from itertools import product

import pytest

from perdure.wire import dapr_api_pb2 as api
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import intake
from tests.fuzz import client, run
from tests.support.deployment import LAYOUTS
from tests.support.scale import sized


@pytest.mark.parametrize(
    ("layout", "server"),
    sized(usual=[("fast", "native")], full=[("fast", "grpcio"), *product(LAYOUTS, ["native"])]),
)
def test_careless_input_hurts_only_its_own_workflows(pool, tmp_path, layout, server):
    first, counts = 100 * list(LAYOUTS).index(layout), Counter()
    with run.deployed(tmp_path, layout, ["--grpc-server", server]) as deployment:
        for seed in range(first, first + sized(usual=2, full=10)):
            report = run.fuzz(deployment, seed)
            assert not report.findings, "\n".join([f"seed {seed}", *report.findings])
            counts += report.counts

    # A fuzzer whose every call was refused would pass too.
    assert min(counts["accepted"], counts["refused"]) > 100
    assert counts["workflowStarted"] > 10


def test_every_kind_of_request_is_sent():
    requests = {kind for kind in intake.RULES if kind.__name__.endswith(("Request", "Response"))}

    assert {pb.CreateInstanceRequest, api.SetMetadataRequest} < requests
    assert requests - {kind for _, kind in client.METHODS} == {pb.GetWorkItemsRequest}
