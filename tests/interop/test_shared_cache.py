"""A shared cache behind a key and TLS, and what `check`, `stats` and the metrics say of it. Clusters: test_cluster.py."""

import json
import subprocess

import pytest
from rig.process import free_port
from rig.proxy import run, s3_upstream
from rig.steps import KiB, MiB, seed
from rig.wire import Fault, Wire, body_bytes
from test_small_objects import fill, hit_share

KEY = {"auth.keys.nodes.access_key_id": "nodes", "auth.keys.nodes.secret_access_key": "a secret of the nodes"}


def using(port, secret="a secret of the nodes", scheme="http"):
    table = {"url": f"{scheme}://127.0.0.1:{port}", "access_key_id": "nodes", "secret_access_key": secret}
    return {f"shared_cache.{key}": value for key, value in table.items()}


def under_kms(_):
    return Fault(edit_reply=lambda head: head.replace(b"\r\n", b"\r\nx-amz-server-side-encryption: aws:kms\r\n", 1))


def test_objects_under_a_kms_key_are_shared_over_tls(direct, wire, start, path, tmp_path):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=cache -addext subjectAltName=IP:127.0.0.1"
    more = "-addext basicConstraints=CA:FALSE -keyout key -out cert"
    subprocess.run(f"{make} {more}".split(), cwd=tmp_path, check=True, capture_output=True)
    cache = start(KEY | {"server.tls_cert": str(tmp_path / "cert"), "server.tls_key": str(tmp_path / "key")})
    settings = using(cache.port, scheme="https") | {"shared_cache.ca_file": str(tmp_path / "cert")}
    data, wire.fault = seed(direct, path, 20 * MiB), under_kms
    assert start(settings).client.get(path).body == data
    wire.take()
    second = start(settings)
    assert second.client.get(path).body == data and body_bytes(wire.take()) <= KiB
    assert second.metric("served_bytes_total", source="shared") == len(data)
    assert second.metric("shared_cache_bytes_total") == len(data)


def test_a_wrong_key_costs_only_speed_and_is_reported(direct, start, bucket):
    sidecar = start(using(start(KEY).port, secret="another secret"))
    objects = fill(direct, bucket, (f"set/{n:03x}" for n in range(20)))
    hit_share(sidecar.client, objects, objects)
    shared = json.loads(sidecar.admin.get("/api/stats").body)["shared_cache"]
    assert shared["health"] == "failing" and "SignatureDoesNotMatch" in shared["last_error"]["cause"]
    assert sidecar.metric("shared_cache_requests_total", outcome="skipped") >= 1
    assert "shared cache: failing" in run("stats", "--admin", sidecar.admin.url)[1]


def test_it_never_gets_the_credentials_for_the_store(direct, store, start, path):
    between = Wire(start(s3_upstream(store.port)).port)
    data = seed(direct, path, MiB)
    assert start({"shared_cache.url": f"http://127.0.0.1:{between.port}"}).client.get(path).body == data
    assert [each.headers.get("authorization") for each in between.take()] == [None]


def test_a_node_that_is_its_own_shared_cache_reports_no_failure(direct, configure, path):
    port = free_port()
    node = configure({"server.listen": f"127.0.0.1:{port}", "shared_cache.url": f"http://127.0.0.1:{port}"}).start()
    data = seed(direct, path, 20 * MiB)
    assert node.client.but(port=port).get(path).body == data
    stats = json.loads(node.admin.get("/api/stats").body)
    assert (stats["failed_requests"], stats["shared_cache"]["errors"]) == (0, 0)
    assert node.metric("shared_cache_requests_total", outcome="own") == 3


@pytest.mark.parametrize(
    ("case", "status", "said"),
    [
        ("right", 0, "ok       shared_cache"),
        ("wrong secret", 1, "SignatureDoesNotMatch"),
        ("no key", 1, "set access_key_id"),
        ("down", 0, "warning  shared_cache"),
    ],
)
def test_check_tries_it(start, configure, case, status, said):
    port = start(KEY).port
    settings = {
        "right": using(port),
        "wrong secret": using(port, "another secret"),
        "no key": {"shared_cache.url": f"http://127.0.0.1:{port}"},
        "down": using(free_port()),
    }
    ended, output = run("check", "--config", configure(settings[case]).config)
    assert ended == status and said in output, output


def test_a_key_without_a_url_is_refused(configure):
    status, output = run("check", "--config", configure({"shared_cache.access_key_id": "nodes"}).config)
    assert status != 0 and "needs shared_cache.url" in output, output
