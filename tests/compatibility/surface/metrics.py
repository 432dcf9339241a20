"""The metrics that a process exports."""

import re

from tests.support.http import call


def scrape(process, port):
    """Each metric's type, and its labels if it has a series."""
    text = call(port, "GET", "/metrics").body
    found = {}
    for name, kind in re.findall(r"^# TYPE (\w+) (\w+)$", text, re.MULTILINE):
        series = re.findall(rf"^{name}(?:_bucket)?{{(.*)}} ", text, re.MULTILINE)
        labels = re.findall(r'(?:^|,)(\w+)="', ",".join(series))
        found[f"{process} metric {name}"] = {f"is a {kind}", *labels}
    return found
