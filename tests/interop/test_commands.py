"""Signals, logs, the admin listener and the commands, beyond their plain use in test_operations.py."""

import json
import os
import pty
import re
import shlex
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress
from importlib.resources import files

import duckdb
import pytest
from rig.process import Process, clean_env, free_port, wait_until
from rig.proxy import BINARY, run, s3_upstream, toml
from rig.s3 import Client, path_of
from rig.steps import MiB, seed
from rig.store import ACCESS_KEY, SECRET_KEY
from rig.wire import Fault, body_bytes

MEMORY = {"upstreams.default.url": "memory://"}


def key(name):
    return {f"auth.keys.{name}.access_key_id": name, f"auth.keys.{name}.secret_access_key": f"{name}-secret"}


def reload(proxy, text):
    """Sends SIGHUP with this file, and returns what the proxy logs about it."""
    before = len(proxy.process.log.read_text())
    proxy.config.write_text(text)
    proxy.process.child.send_signal(signal.SIGHUP)
    wait_until(lambda: "reloaded" in proxy.process.log.read_text()[before:], "an answer to SIGHUP")
    return proxy.process.log.read_text()[before:]


def test_sighup_reloads_keys_rules_and_the_token_and_survives_a_bad_file(direct, start, bucket, path):
    proxy = start(key("old") | {"auth.admin_token": "old"})
    seed(direct, path, 100)
    old, new = (Client(proxy.port, name, f"{name}-secret") for name in ("old", "new"))
    kept = {name: value for name, value in proxy.settings.items() if not name.startswith("auth.")}
    rule = {"rules.off.match": f"{bucket}/**", "rules.off.cache": False}

    def page(token):
        return proxy.admin.send_raw("GET", "/", {"authorization": f"Bearer {token}"}).status

    assert "memroy" in reload(proxy, toml(kept | key("new") | {"cache.memroy": "1GiB"}))
    assert (old.get(path).status, new.get(path).status, page("old")) == (200, 403, 200)
    reload(proxy, toml(kept | key("new") | rule | {"auth.admin_token": "new"}))
    assert (old.get(path).status, new.get(path).headers["x-cache"]) == (403, "BYPASS")
    assert (page("old"), page("new")) == (401, 200)


def test_sighup_says_that_an_upstreams_secret_needs_a_restart(start):
    proxy = start()
    reload(proxy, toml(proxy.settings | {"upstreams.default.secret_access_key": "rotated"}))
    assert "changes to upstreams take effect at the next start" in proxy.process.log.read_text()


def test_a_second_signal_ends_the_drain(start, wire, path):
    proxy, wire.fault = start({"server.drain": "forever"}), lambda _: Fault(delay=60)
    with socket.create_connection(("127.0.0.1", proxy.port)) as reader:
        reader.sendall(f"GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode())
        wait_until(lambda: wire.log, "the read is under way")
        proxy.process.child.send_signal(signal.SIGINT)
        wait_until(lambda: proxy.admin.get("/readyz").status == 503, "draining")
        assert proxy.admin.get("/healthz").status == 200
        proxy.process.child.send_signal(signal.SIGINT)
        assert proxy.process.child.wait(5) == 0


def test_the_loudest_log_is_json_and_holds_no_secret(direct, configure, wire, path):
    chain = s3_upstream(wire.port, access_key_id=None, secret_access_key=None)
    env = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY, "RUST_LOG": "trace,aws_sigv4=trace"}
    data, proxy = seed(direct, path, 100), configure(chain | {"log.format": "json"}).start(env=env)
    assert proxy.client.get(path).body == data
    assert proxy.process.stop() == 0
    log, signature = proxy.process.log.read_text(), wire.take()[0].headers["authorization"][-64:]
    assert SECRET_KEY not in log and signature not in log
    assert {json.loads(line)["target"].split("::")[0] for line in log.splitlines()} == {"nearside"}


def test_only_probes_and_metrics_take_any_host_and_only_post_changes_anything(start):
    admin, foreign = start(MEMORY).admin, {"host": "nearside.cache.svc:9801"}
    pages = ("/metrics", "/healthz", "/readyz", "/", "/api/stats")
    assert [admin.get(page, headers=foreign).status for page in pages] == [200, 200, 200, 403, 403]
    for action in ("/api/purge?prefix=lake/", "/api/warm?prefix=lake/"):
        assert admin.get(action).status == 405
        assert admin.send("POST", action, {"origin": "https://site.example"}).status == 403
    assert admin.send("POST", "/api/purge").status == 400


def test_idle_connections_do_not_shut_out_a_probe(start):
    admin = start(MEMORY).admin
    with ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(("127.0.0.1", admin.port), 5)) for _ in range(300)]
        assert admin.but(timeout=5).get("/healthz").status == 200
        assert idle[0].recv(1) == b""


@pytest.mark.parametrize("upstream", ["s3", "memory"])
def test_warm_pages_through_odd_keys(direct, store, start, bucket, upstream):
    proxy = start(MEMORY if upstream == "memory" else s3_upstream(store.port))
    writer = proxy.client if upstream == "memory" else direct
    writer.put(f"/{bucket}")
    names = ["a b", "a+b", "a%2Fb", "<é&>", *map(str, range(1000))]
    for name in names:
        assert writer.put(path_of(bucket, f"x +/{name}"), b"data").status == 200
    status, output = run("warm", f"s3://{bucket}/x +/", "--admin", proxy.admin.url)
    assert status == 0 and "1,004 objects" in output, output


def test_warm_goes_on_after_a_failure_and_warns_of_too_much_data(direct, start, wire, bucket):
    proxy = start({"cache.memory": "16MiB"})
    for name in ("1", "2", "locked", "big"):
        seed(direct, f"/{bucket}/{name}", 40 * MiB if name == "big" else MiB)
    wire.fault = lambda exchange: Fault(status=403) if "locked" in exchange.target else None
    status, output = run("warm", f"s3://{bucket}", "--admin", proxy.admin.url)
    assert status == 1 and all(part in output for part in ("3 objects", f"{bucket}/locked", "exceeds")), output
    assert body_bytes(wire.take()) // MiB == 42
    status, output = run("warm", "s3://absent/", "--admin", proxy.admin.url)
    assert status == 1 and "NoSuchBucket" in output


def test_warm_draws_a_bar_on_a_terminal_and_stops_when_interrupted(direct, start, wire, bucket):
    proxy, wire.latency = start(), 0.5
    for number in range(200):
        seed(direct, f"/{bucket}/{number}", 10)
    screen, terminal = pty.openpty()
    argv = [BINARY, "warm", f"s3://{bucket}", "--admin", proxy.admin.url]
    with subprocess.Popen(argv, stderr=terminal, env=clean_env({"TERM": "xterm"})) as warm:
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while b"of 200 objects" not in shown:
                shown += os.read(screen, 4096)
        warm.send_signal(signal.SIGINT)
    os.close(screen)
    assert b"of 200 objects" in shown and len(wire.take()) < 100


def test_commands_say_why_they_cannot_reach_the_proxy(start):
    proxy = start(MEMORY | {"auth.admin_token": "open-sesame"})
    assert "is the proxy running" in run("stats", "--admin", f"127.0.0.1:{free_port()}")[1]
    assert "admin_listen" in run("stats", "--admin", proxy.client.url)[1]
    assert "NEARSIDE_AUTH__ADMIN_TOKEN" in run("stats", "--admin", proxy.admin.url)[1]
    listen = proxy.settings["server.admin_listen"]
    status, output = run(
        "stats", env={"NEARSIDE_AUTH__ADMIN_TOKEN": "open-sesame", "NEARSIDE_SERVER__ADMIN_LISTEN": listen}
    )
    assert status == 0 and "of 256.0 MiB" in output


def test_check_reports_every_problem_and_passes_beside_a_running_proxy(start, configure, wire, disk, tmp_path):
    assert run("check", "--config", start(disk).config)[0] == 0
    (tmp_path / "file").write_text("no PEM")
    broken = dict.fromkeys(("server.tls_cert", "server.tls_key", "cache.disk_path"), str(tmp_path / "file"))
    status, output = run("check", "--config", configure(broken | s3_upstream(wire.port, url="s3://absent")).config)
    assert status == 1 and all(part in output for part in ("tls_cert", "disk_path", "NoSuchBucket", "3 problems"))


def test_check_knows_a_file_that_is_no_trace(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    statuses = [
        run("check", "--upstream", "memory://", "--trace", str(tmp_path / name))[0] for name in ("new", "notes.txt")
    ]
    assert statuses == [0, 1]


@pytest.mark.parametrize("glob", ["s3://lake/raw/*", "s3://lake/raw/*.parquet", "s3://lake/raw/**/part-*.csv"])
def test_purge_refuses_a_glob(start, glob):
    status, output = run("purge", glob, "--admin", start().admin.url)
    assert status == 2 and "s3://lake/raw/ covers" in output


def test_completions_and_the_man_page(tmp_path):
    script = run("completions", "bash")[1]
    assert (
        "--disk-path" in script and subprocess.run(["bash", "-n"], input=script.encode(), check=False).returncode == 0
    )
    assert ".TH nearside 1" in run("man")[1]
    assert run("man", "--out", tmp_path)[0] == 0 and "max\\-age" in (tmp_path / "nearside-serve.1").read_text()


def test_the_lines_that_the_demo_prints_work(tmp_path):
    demo = Process([BINARY, "demo", "--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"], tmp_path / "log")
    try:
        demo.wait_for(lambda: "GROUP BY" in demo.log.read_text(), "demo")
        printed = demo.log.read_text()
        store_bytes = dict(re.findall(r"^(direct|cold|warm|herd) .* ms +\d+ +(.*)$", printed, re.MULTILINE))
        assert store_bytes == {"direct": "8.0 MiB", "cold": "8.0 MiB", "warm": "0 B", "herd": "8.0 MiB"}

        script, duckdb_line = printed[printed.index("export ") :].split("# DuckDB")
        shown = subprocess.run(["bash", "-ec", script], env=clean_env(), capture_output=True, text=True, check=False)
        assert all(part in shown.stdout for part in ("trips.parquet", "Osaka,Japan", "shape: (5, 2)")), shown.stderr

        db = duckdb.connect(config={"autoinstall_known_extensions": False})
        httpfs = files("duckdb_extension_httpfs") / "extensions" / f"v{duckdb.__version__}" / "httpfs.duckdb_extension"
        db.execute(f"LOAD '{httpfs}'")
        fares = dict(db.execute(shlex.split(duckdb_line)[-1]).fetchall())
        assert len(fares) == 5 and max(fares, key=fares.get) == "Japan"
        assert demo.stop() == 0
    finally:
        demo.kill()
