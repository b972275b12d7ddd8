"""The Compose playground, as far as it runs without an engine."""

import json
import os

import pytest
from rig.deploy import ROOT, serving, tool
from rig.s3 import Client
from rig.steps import MiB, put_in_parts, seed

FOLDER = ROOT / "deploy/compose"


@pytest.fixture(scope="module")
def services():
    return json.loads(tool("docker-compose", "-f", FOLDER / "compose.yaml", "config", "--format=json"))["services"]


def test_its_files_exist_and_its_ports_stay_on_loopback(services, tmp_path):
    for service in services.values():
        assert all(os.path.isfile(each["source"]) for each in service["volumes"] if each["type"] == "bind")
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
    (tmp_path / "prometheus.yml").write_text((FOLDER / "prometheus.yml").read_text())
    (tmp_path / "alerts.yml").write_text((ROOT / "grafana/alerts.yml").read_text())
    tool("promtool", "check", "config", tmp_path / "prometheus.yml")


def test_the_proxy_serves_from_a_store_that_is_built_here(services, tmp_path):
    variables = services["nearside"]["environment"]
    assert services["store"]["build"] == services["nearside"]["build"]
    assert variables["NEARSIDE_UPSTREAMS__DEFAULT__ENDPOINT"] == "http://store:9800"
    assert services["store"]["environment"]["NEARSIDE_SERVER__LISTEN"] == "0.0.0.0:9800"
    with (
        serving(tmp_path / "store", services["store"]["environment"]) as store,
        serving(tmp_path / "proxy", variables, "--endpoint", store.client.url) as proxy,
    ):
        player = Client(proxy.port, "play-key", "play-secret")
        assert player.put("/playground").status == 200
        data = seed(player, "/playground/a", 6 * MiB)
        assert put_in_parts(player, "/playground/b", data).status == 200
        assert player.get("/playground/b").body == data
        assert proxy.client.get("/playground/a").status == 403
    assert (tmp_path / "store/volume/playground/a").read_bytes() == data
