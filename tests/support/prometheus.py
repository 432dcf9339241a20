"""A real Prometheus that scrapes one target and evaluates rules, four times a second."""

from urllib.parse import urlencode

import yaml

from tests.support.http import call
from tests.support.server_install import program
from tests.support.servers import _Server


class Prometheus(_Server):
    def __init__(self, directory, target=None, rule_groups=(), *, jobs=None):
        """`jobs` are scrape configurations, which replace `target`."""
        super().__init__(directory)
        rules, self._config = self.directory / "rules.yaml", self.directory / "prometheus.yaml"
        rules.write_text(yaml.safe_dump({"groups": list(rule_groups)}))
        config = {
            "global": {"scrape_interval": "250ms", "evaluation_interval": "250ms"},
            "rule_files": [str(rules)],
            "scrape_configs": jobs
            or [{"job_name": "sidecar", "static_configs": [{"targets": [target]}]}],
        }
        self._config.write_text(yaml.safe_dump(config))

    def query(self, expression):
        """The labels and the value of each series."""
        found = self._get("query", query=expression)["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    def firing(self):
        """Each alert's labels and annotations, by its name."""
        return {
            alert["labels"]["alertname"]: alert["labels"] | alert["annotations"]
            for alert in self._get("alerts")["alerts"]
            if alert["state"] == "firing"
        }

    def _get(self, path, **parameters):
        reply = call(self.port, "GET", f"/api/v1/{path}?{urlencode(parameters)}")
        if reply.status != 200:
            raise RuntimeError(f"Prometheus refused {parameters}: {reply.body}")
        return reply.body["data"]

    def _command(self):
        return [
            program("prometheus", "prometheus"),
            f"--config.file={self._config}",
            f"--storage.tsdb.path={self.directory / 'data'}",
            f"--web.listen-address={self.address}",
        ]

    def _serving(self):
        return call(self.port, "GET", "/-/ready").status == 200
