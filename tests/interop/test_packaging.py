"""The image, the Compose file, the systemd unit and the sidecar's settings, as far as they run without an engine."""

import json
import os
import subprocess
import tomllib

import pytest
from rig.deploy import ROOT, tool
from rig.dns import NameServer
from rig.process import Process, free_port, listening
from rig.proxy import BINARY
from rig.s3 import Client
from rig.steps import MiB, seed
from rig.store import ACCESS_KEY, SECRET_KEY

UPSTREAM_KEYS = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY, "AWS_REGION": "us-east-1"}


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
