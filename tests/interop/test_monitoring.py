"""The dashboard and the alerts against a real Prometheus, and the estimated hit ratio against real runs."""

import json
import math
import random
import re
from statistics import mean
from urllib.parse import urlencode

import pytest
import yaml
from rig.deploy import ROOT, tool
from rig.peers import Origin
from rig.process import Process, free_port, listening, wait_until
from rig.proxy import s3_upstream
from rig.s3 import Client
from rig.steps import KiB, MiB, blob, seed, span, together

PANELS = json.loads((ROOT / "grafana/dashboard.json").read_text())["panels"]
ALERTS = ROOT / "grafana/alerts.yml"
VARIABLES = {"$job": ".*", "$instance": ".*", "$__rate_interval": "1m", "$__range": "1m"}


class Prometheus:
    def __init__(self, home, target):
        self.client = Client(free_port())
        job = {"job_name": "sidecars", "static_configs": [{"targets": [f"127.0.0.1:{target}"]}]}
        config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}
        (home / "prometheus.yml").write_text(json.dumps(config))
        flags = f"--config.file={home}/prometheus.yml", f"--storage.tsdb.path={home}/tsdb"
        self.process = Process(
            ["prometheus", *flags, f"--web.listen-address=127.0.0.1:{self.client.port}"], home / "log"
        )
        self.process.wait_for(lambda: listening(self.client.port) and self.client.get("/-/ready").status == 200, "it")

    def numbers(self, query):
        for name, value in VARIABLES.items():
            query = query.replace(name, value)
        reply = self.client.get(f"/api/v1/query?{urlencode({'query': query})}")
        assert reply.status == 200, (query, reply)
        values = (float(each["value"][1]) for each in json.loads(reply.body)["data"]["result"])
        return [value for value in values if math.isfinite(value)]

    def wait_for_scrapes(self):
        def count():
            return sum(self.numbers("sum_over_time(up[1h])"))

        before = count()
        wait_until(lambda: count() >= before + 2, "two scrapes", 60)


def mixed_load(direct, client, bucket, turn):
    path = f"/{bucket}/{turn}"
    seed(direct, path, 8 * MiB)
    assert all(client.get(path, span(at, 256 * KiB)).status == 206 for at in range(0, 8 * MiB, 256 * KiB))
    assert [client.get(path).status for _ in range(3)] == [200] * 3
    assert client.get(f"{path}?response-content-type=text/plain").status == 200
    assert client.get(f"{path}.absent").status == 404


def test_the_alerts():
    assert "SUCCESS" in tool("promtool", "test", "rules", ROOT / "grafana/alerts.test.yml")
    tested = (ROOT / "grafana/alerts.test.yml").read_text()
    assert all(rule["alert"] in tested for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"])


def test_the_metrics_are_well_formed_and_the_alerts_name_real_ones(start, disk, direct, bucket):
    proxy = start(disk | {"shared_cache.url": start().client.url})
    mixed_load(direct, proxy.client, bucket, 0)
    text = proxy.admin.get("/metrics").body.decode()
    tool("promtool", "check", "metrics", stdin=text)
    named = set(re.findall(r"\b(?:nearside|process)_\w+", ALERTS.read_text()))
    assert named <= set(re.findall(r"^\w+", text, re.MULTILINE))


def test_every_panel_gets_data(start, disk, direct, bucket, tmp_path):
    key = {"access_key_id": "any-key", "secret_access_key": "any-secret"}
    shared = {"shared_cache.url": start().client.url}
    proxy = start(disk | shared | {f"auth.keys.etl.{field}": value for field, value in key.items()})
    prometheus = Prometheus(tmp_path, proxy.admin.port)
    try:
        for turn in range(2):
            mixed_load(direct, proxy.client, bucket, turn)
            prometheus.wait_for_scrapes()
        queries = [(panel["title"], target["expr"]) for panel in PANELS for target in panel.get("targets", [])]
        answers = [(title, prometheus.numbers(query)) for title, query in queries]
    finally:
        prometheus.process.kill()
    assert [title for title, numbers in answers if not numbers] == []
    shown = {title: numbers[0] for title, numbers in answers}
    assert (shown["Instances"], shown["Failed requests"], shown["Disk faults"]) == (1, 0, 0)
    assert shown["Bytes served from the cache"] > 0.5 and shown["Download avoided"] > 8 * MiB


@pytest.fixture
def origin(tmp_path_factory):
    sizes = {"large": 256 * KiB, "medium": 100 * KiB, "small": KiB}
    origin = Origin(tmp_path_factory.mktemp("origin"), {name: blob(size) for name, size in sizes.items()})
    yield origin
    origin.process.stop()


@pytest.mark.parametrize("skew", [0, 0.8], ids=["uniform", "skewed"])
@pytest.mark.parametrize(("kind", "count", "mebibytes"), [("large", 640, 32), ("medium", 700, 16), ("small", 4000, 2)])
def test_the_estimate_matches_real_runs_at_those_sizes(start, origin, skew, kind, count, mebibytes):
    paths = [f"/{kind}/{number}" for number in range(count)]
    trace = random.Random(1).choices(paths, [rank**-skew for rank in range(1, count + 1)], k=6 * count)
    settings = s3_upstream(origin.port) | {"freshness.max_age": "forever", "prefetch.enabled": False}
    sizes = {"0.5x": 0.5, "1x": 1, "2x": 2, "4x": 4}
    proxies = {name: start(settings | {"cache.memory": int(size * mebibytes * MiB)}) for name, size in sizes.items()}

    def read(proxy, paths):
        """Bytes served so far, and those of them that came from the upstream."""
        assert all(proxy.client.get(path).status == 200 for path in paths)
        return proxy.metric("served_bytes_total"), proxy.metric("served_bytes_total", source="upstream")

    def run(proxy):
        """The estimate follows recent reads, so both figures are taken over the second half."""
        before, estimates = read(proxy, trace[: 3 * count]), []
        for at in range(3 * count, len(trace), count // 10):
            after = read(proxy, trace[at : at + count // 10])
            estimates.append({name: proxy.metric("estimated_hit_ratio", size=name) for name in sizes})
        return 1 - (after[1] - before[1]) / (after[0] - before[0]), estimates

    runs = dict(zip(sizes, together(run, proxies.values()), strict=True))
    real = {name: ratio for name, (ratio, _) in runs.items()}
    estimated = {name: mean(each[name] for each in runs["1x"][1]) for name in sizes}
    print(f"{real=} {estimated=}")
    assert real["4x"] > real["0.5x"] + 0.3
    assert estimated == pytest.approx(real, abs=0.08)
