"""The dashboard's and the alerts' queries, on a real Prometheus that scrapes a real server."""

import json
import re
import urllib.request
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from scripts.backing import free_ports
from scripts.server import Process, Server
from tests.support.calls import ask, eventually
from tests.support.tools import need

MONITORING = Path(__file__).parents[2] / "scripts/monitoring"
(ALERTS,) = [group["rules"] for group in yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]]
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
PANEL_QUERIES = [target["expr"].replace("$__rate_interval", "1m") for panel in PANELS for target in panel["targets"]]


@pytest.fixture(scope="module")
def prometheus(tied, plain_adapters, tmp_path_factory):
    need("prometheus")
    home = tmp_path_factory.mktemp("prometheus")
    (port,) = free_ports(1)

    def get(route, **parameters):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port}/api/v1/{route}?{urlencode(parameters)}") as reply:
            return json.load(reply)["data"]

    with Server(tied, "--adapter-dir", plain_adapters, "--metrics-listen", "127.0.0.1:0") as server:
        ask(server, [5, 6], adapter="r4", max_tokens=4, ignore_eos=True)
        target = server.wait_for(r"Metrics are at http://(\S+)/metrics")[1]
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(MONITORING / "alerts.yaml")],
            "scrape_configs": [{"job_name": "lorakeet", "static_configs": [{"targets": [target]}]}],
        }
        (home / "config.yaml").write_text(yaml.dump(config))
        flags = f"--config.file={home}/config.yaml", f"--storage.tsdb.path={home}/data"
        with Process(*flags, f"--web.listen-address=127.0.0.1:{port}", program=["prometheus"]) as process:
            process.wait_for("ready to receive web requests")
            eventually(lambda: get("query", query="rate(lorakeet_requests_total[1m])")["result"], seconds=120)
            yield get


def test_every_query_names_real_metrics_and_labels(prometheus):
    for query in [*PANEL_QUERIES, *(alert["expr"] for alert in ALERTS)]:
        labels = {label for listed in re.findall(r"by \((.*?)\)", query) for label in listed.split(", ")}
        labels.update(re.findall(r"\{(\w+)[=!]", query))
        for metric in re.findall(r"lorakeet_\w+", query):
            series = prometheus("query", query=metric)["result"]
            assert series, metric
            assert labels <= series[0]["metric"].keys(), query


def test_every_panel_has_data(prometheus):
    assert [query for query in PANEL_QUERIES if not prometheus("query", query=query)["result"]] == []


def test_the_rules_load_and_none_holds_for_a_healthy_server(prometheus):
    (group,) = prometheus("rules")["groups"]
    assert [rule["name"] for rule in group["rules"]] == [alert["alert"] for alert in ALERTS]
    about_health = [alert for alert in ALERTS if "time_to_first_token" not in alert["expr"]]
    assert [alert for alert in about_health if prometheus("query", query=alert["expr"])["result"]] == []
