"""One HTTP call to a sidecar, with the path sent exactly as it is given."""

import http.client
import json
from contextlib import closing
from typing import NamedTuple

from tests.support.servers import HOST
from tests.support.waiting import TIMEOUT_SECONDS


class Reply(NamedTuple):
    status: int
    body: object
    """Parsed if it is JSON, and otherwise text."""

    @property
    def refusal(self):
        return self.status, self.body["errorCode"]


def call(port, method, path, body=None, headers=None, host=HOST):
    with closing(http.client.HTTPConnection(host, port, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        text = response.read().decode()
        is_json = response.getheader("Content-Type", "").startswith("application/json")
        return Reply(response.status, json.loads(text) if is_json else text)
