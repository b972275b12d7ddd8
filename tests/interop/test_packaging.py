"""The image, the Compose file, the systemd unit and the sidecar's settings, as far as they run without an engine."""

import contextlib
import json
import os
import subprocess
import tomllib

import pytest
from rig.deploy import ROOT, kustomize, only, tool
from rig.dns import NameServer
from rig.process import Process, free_port, listening
from rig.proxy import BINARY, Proxy
from rig.s3 import Client
from rig.steps import MiB, seed
from rig.store import ACCESS_KEY, SECRET_KEY

UPSTREAM_KEYS = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY, "AWS_REGION": "us-east-1"}


@contextlib.contextmanager
def serving(home, env, store):
    """A proxy that has only these variables, with loopback addresses and a folder of the test's."""
    proxy = Proxy(home, {})
    listeners = "--listen", f"127.0.0.1:{proxy.port}", "--admin-listen", f"127.0.0.1:{proxy.admin.port}"
    proxy.start(*listeners, "--endpoint", store.client.url, "--disk-path", home / "disk", "--disk", "256MiB", env=env)
    try:
        yield proxy
    finally:
        proxy.process.kill()


def test_the_sidecar_serves_with_its_settings(store, direct, path, tmp_path):
    data, settings = seed(direct, path, MiB), only(kustomize(ROOT / "deploy/example-job"), "ConfigMap")["data"]
    with serving(tmp_path, settings | UPSTREAM_KEYS, store) as proxy:
        assert proxy.client.get(path).body == data
        assert proxy.metric("cache_capacity_bytes", tier="memory") == 2048 * MiB


def test_compose(store, tmp_path):
    folder = ROOT / "deploy/compose"
    services = json.loads(tool("docker-compose", "-f", folder / "compose.yaml", "config", "--format=json"))["services"]
    for service in services.values():
        assert all(os.path.isfile(each["source"]) for each in service["volumes"] if each["type"] == "bind")
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
    (tmp_path / "prometheus.yml").write_text((folder / "prometheus.yml").read_text())
    (tmp_path / "alerts.yml").write_text((ROOT / "grafana/alerts.yml").read_text())
    tool("promtool", "check", "config", tmp_path / "prometheus.yml")

    env, minio = services["nearside"]["environment"], services["minio"]["environment"]
    keys = {
        "NEARSIDE_UPSTREAMS__DEFAULT__ACCESS_KEY_ID": ACCESS_KEY,
        "NEARSIDE_UPSTREAMS__DEFAULT__SECRET_ACCESS_KEY": SECRET_KEY,
    }
    assert [env[name] for name in keys] == [minio["MINIO_ROOT_USER"], minio["MINIO_ROOT_PASSWORD"]]
    with serving(tmp_path / "proxy", env | keys, store) as proxy:
        player = Client(proxy.port, "play-key", "play-secret")
        assert player.put("/playground").status == 200
        data = seed(player, "/playground/a", 100)
        assert player.get("/playground/a").body == data and proxy.client.get("/playground/a").status == 403


def test_the_systemd_unit(tmp_path):
    unit = tmp_path / "nearside.service"
    unit.write_text((ROOT / "deploy/systemd" / unit.name).read_text().replace("/usr/local/bin/nearside", str(BINARY)))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True, check=False)
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr  # an unknown key is only a warning


def test_the_deployments_name_this_version():
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]["version"]
    assert f"appVersion: {version}\n" in (ROOT / "deploy/helm/nearside/Chart.yaml").read_text()
    assert f"image: nearside:{version}\n" in (ROOT / "deploy/sidecar/sidecar.yaml").read_text()


@pytest.fixture
def buildah(tmp_path):
    static = "=>" not in subprocess.run(["ldd", BINARY], capture_output=True, text=True, check=False).stdout
    if not (static and os.geteuid() == 0):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs root, and the static binary that .ci/run builds")
    return ["buildah", "--storage-driver=vfs", f"--root={tmp_path}/storage", f"--runroot={tmp_path}/run"]


def test_the_image(buildah, store, direct, path, tmp_path):
    """The last stage of the Containerfile; the binary under test stands in for the output of the first."""
    tool(ROOT / "deploy/image-root", BINARY, tmp_path / "build/image")
    (tmp_path / "empty").mkdir()
    stage = f"--build-context=build={tmp_path}/build", "-f", ROOT / "deploy/Containerfile", tmp_path / "empty"
    tool(*buildah, "bud", "--isolation=chroot", "--pull-never", "-t", "nearside", *stage)
    config = json.loads(tool(*buildah, "inspect", "nearside"))["OCIv1"]["config"]
    container = tool(*buildah, "from", "--pull-never", "nearside").strip()

    data, client, admin = seed(direct, path, MiB), Client(free_port()), Client(free_port())
    (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    run = [
        *(*buildah, "run", "--isolation=chroot", f"--volume={tmp_path}/resolv.conf:/etc/resolv.conf:ro"),
        *(f"--env={name}={value}" for name, value in (UPSTREAM_KEYS | {"AWS_EC2_METADATA_DISABLED": "true"}).items()),
        *(container, "--", *config["Entrypoint"], *config["Cmd"]),
        *("--listen", f"127.0.0.1:{client.port}", "--admin-listen", f"127.0.0.1:{admin.port}"),
        *("--upstream", "s3://", "--endpoint", f"http://store.test:{store.port}"),
        *("--disk-path", "/var/cache/nearside/blocks", "--disk", "256MiB"),
    ]
    root = tool(*buildah, "mount", container).strip()
    assert os.path.getsize(f"{root}/etc/ssl/certs/ca-certificates.crt") > 100_000
    with NameServer(53):  # a resolver has no setting for the port
        runner = Process(run, tmp_path / "image.log")
        try:
            runner.wait_for(lambda: listening(admin.port) and admin.get("/readyz").status == 200, "container")
            assert client.get(path).body == data
        finally:
            runner.kill_tree()
    written = tool("find", root, "-user", "65532", "-printf", "%P\n").split()
    assert "var/cache/nearside/blocks" in written and all(name.startswith("var/cache/nearside") for name in written)
