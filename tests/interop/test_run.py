"""Which store `nearside run` fronts, what it sets for the command, and its traces."""

import contextlib
import json
import subprocess
import sys
import time

import pytest
from clients import Target, wrapped
from rig.deploy import tool
from rig.mock import Mock
from rig.process import clean_env, wait_until
from rig.proxy import BINARY, Proxy, run
from rig.steps import seed
from rig.store import ACCESS_KEY, SECRET_KEY


@pytest.fixture
def shell(store, tmp_path):
    return {
        "HOME": str(tmp_path),
        "AWS_ENDPOINT_URL": store.client.url,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": "us-east-1",
    }


@pytest.fixture(scope="module")
def lake(store):
    bucket = store.new_bucket()
    wrapped.prepare(Target(store.client.url, ACCESS_KEY, SECRET_KEY, bucket))
    return bucket


def test_gdals_own_variables_name_the_store(store, lake, shell):
    del shell["AWS_ENDPOINT_URL"]
    shell |= {"AWS_S3_ENDPOINT": f"127.0.0.1:{store.port}", "AWS_HTTPS": "NO"}
    status, output = run("run", "--", sys.executable, "-c", wrapped.script("gdal", lake), env=shell)
    assert status == 0 and "waited for the store" in output, output


def changed_by_run(env, *flags):
    """The variables that the command has under `run` and not without it. A variable that is removed has `None`."""
    code = "import json, os; print(json.dumps(dict(os.environ)))"
    alone, under = (
        json.loads(tool(*wrapper, sys.executable, "-c", code, env=env))
        for wrapper in ([], [BINARY, "run", *flags, "--"])
    )
    return {name: under.get(name) for name in alone | under if alone.get(name) != under.get(name)}


def test_no_variable_is_set_that_covers_other_services_or_hosts(shell):
    changed = changed_by_run(shell)
    assert {name for name in changed if not name.startswith("NEARSIDE_")} == {
        *("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT", "AWS_ALLOW_HTTP"),
        *("AWS_S3_ENDPOINT", "AWS_VIRTUAL_HOSTING", "S3_ENDPOINT_URL"),
    }


@pytest.mark.parametrize("name", ["S3_ENDPOINT_URL", "FSSPEC_S3_ENDPOINT_URL", "AWS_S3_ENDPOINT", "DUCKDB_S3_ENDPOINT"])
def test_a_client_whose_own_variable_names_another_store_keeps_it(shell, name):
    shell |= {"DUCKDB_S3_USE_SSL": "false"}
    assert name in changed_by_run(shell | {name: shell["AWS_ENDPOINT_URL"]})
    assert name not in changed_by_run(shell | {name: "http://127.0.0.1:1"})


def test_a_store_that_only_one_client_knows_gets_no_other_clients_requests(shell):
    shell["S3_ENDPOINT_URL"] = shell.pop("AWS_ENDPOINT_URL")
    assert [name for name in changed_by_run(shell) if not name.startswith("NEARSIDE_")] == ["S3_ENDPOINT_URL"]


def test_duckdb_needs_no_line_if_its_user_has_turned_tls_off(lake, shell):
    script = wrapped.script("duckdb", lake, "pass")
    status, output = run("run", "--", sys.executable, "-c", script, env=shell | {"DUCKDB_S3_USE_SSL": "false"})
    assert status == 0 and "waited for the store" in output, output


def test_an_sdk_that_would_refuse_the_endpoint_goes_direct_and_is_told(shell):
    del shell["AWS_ENDPOINT_URL"]
    shell |= {"AWS_USE_FIPS_ENDPOINT": "true"}
    assert "AWS_ENDPOINT_URL_S3" not in changed_by_run(shell)
    assert run("run", "--", "true", env=shell)[1].startswith("nearside: AWS_USE_FIPS_ENDPOINT")


@pytest.mark.parametrize(
    "config, more, cause",
    [
        ("[default]\nregion = a\nhush-secret\n", {}, ".aws/config: line 3"),
        ("", {"AWS_ENDPOINT": "http://127.0.0.1:1"}, "AWS_ENDPOINT names another store"),
    ],
)
def test_a_store_that_cannot_be_told_stops_the_start(shell, tmp_path, config, more, cause):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text(config)
    status, output = run("run", "--", "echo", "started", env=shell | more)
    assert status == 1 and cause in output and "started" not in output and "hush" not in output, output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_as_people_type_it_names_the_store(lake, shell, tmp_path, encoding):
    keys = f"  AWS_ACCESS_KEY_ID: {shell.pop('AWS_ACCESS_KEY_ID')}\n  aws_secret_access_key={SECRET_KEY}\n"
    services = f"  services = near\n[services near]\ns3 =\n  endpoint_url = {shell.pop('AWS_ENDPOINT_URL')}\n"
    del shell["AWS_SECRET_ACCESS_KEY"]
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text(f"[profile 'my lab'] (the rack)\n{keys}{services}", encoding, newline="\r\n")
    # Whatever missed the endpoint would meet this closed port, and not AWS.
    shell |= {"AWS_DEFAULT_PROFILE": "my lab", "HTTPS_PROXY": "http://127.0.0.1:1"}
    status, output = run("run", "--", BINARY, "warm", f"s3://{lake}/rows.txt", env=shell)
    assert status == 0, output


def test_a_profile_that_uses_the_jobs_key_for_another_store_is_told_before_the_start(shell, tmp_path):
    (tmp_path / ".aws").mkdir()
    for secret, is_told in (SECRET_KEY, True), ("another", False):
        keys = f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {secret}\n"
        (tmp_path / ".aws/config").write_text(f"[profile mirror]\nendpoint_url = http://127.0.0.1:1\n{keys}")
        assert run("run", "--", "echo", env=shell)[1].startswith("nearside: The profile mirror") == is_told


def test_a_store_that_does_not_know_the_jobs_key_may_be_the_wrong_one(lake, shell):
    script = wrapped.script("polars", lake)
    status, output = run("run", "--", sys.executable, "-c", script, env=shell | {"AWS_ACCESS_KEY_ID": "of-another"})
    assert status == 1 and "is failing" in output and "--endpoint" in output, output


def test_the_profiles_addressing_style_is_kept(shell, tmp_path):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text("[default]\ns3 =\n  addressing_style = virtual\n")
    # The mock is also the HTTP proxy, so that no name is looked up.
    with Mock(lambda _: (200, {"ETag": '"1"'}, b"")) as mock:
        shell |= {"AWS_ENDPOINT_URL": f"http://localhost:{mock.server_port}", "HTTP_PROXY": mock.url}
        code = "import boto3; boto3.client('s3').put_object(Bucket='lake', Key='a', Body=b'1')"
        assert run("run", "--", sys.executable, "-c", code, env=shell)[0] == 0
    assert [each.headers["host"] for each in mock.log] == [f"lake.localhost:{mock.server_port}"]


def test_a_ca_bundle_for_python_is_trusted(shell, tmp_path):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=store -addext subjectAltName=IP:127.0.0.1"
    files = "-keyout", tmp_path / "key", "-out", tmp_path / "cert"
    tool(*make.split(), "-addext", "basicConstraints=CA:FALSE", *files)
    tls = {"server.tls_cert": str(tmp_path / "cert"), "server.tls_key": str(tmp_path / "key")}
    far = Proxy(tmp_path / "far", tls | {"upstreams.default.url": "memory://"}).start()
    try:
        shell |= {"AWS_ENDPOINT_URL": f"https://127.0.0.1:{far.port}", "AWS_MAX_ATTEMPTS": "1"}
        job = "run", "--", sys.executable, "-c", "import boto3; boto3.client('s3').list_buckets()"
        assert [run(*job, env=shell | {"REQUESTS_CA_BUNDLE": str(tmp_path / name)})[0] for name in ("cert", "no")] == [
            0,
            1,
        ]
    finally:
        far.process.kill()


def test_a_bucket_in_upstream_is_one_of_the_callers_store(lake, shell):
    status, output = run("run", "--upstream", f"s3://{lake}", "--", BINARY, "stats", "--json", env=shell)
    assert status == 0 and shell["AWS_ENDPOINT_URL"].removeprefix("http://") in output, output


def test_each_spelling_of_no_proxy_keeps_its_hosts(shell):
    proxied = {"HTTPS_PROXY": "http://127.0.0.1:1", "NO_PROXY": "a", "no_proxy": "b"}
    with running("echo $NO_PROXY $no_proxy", shell | proxied) as (_, lists):
        assert [each.split(",")[:2] for each in lists] == [["a", "127.0.0.1"], ["b", "127.0.0.1"]]


def test_neither_other_runs_nor_its_own_damaged_trace_stop_a_run(lake, shell, tmp_path):
    job = "run", "--disk", "1GiB", "--", sys.executable, "-c", wrapped.script("boto3", lake)
    assert run(*job, env=shell)[0] == 0
    (trace,) = (tmp_path / ".cache/nearside/traces").iterdir()
    trace.write_bytes(b"\0" + trace.read_bytes()[1:])
    with contextlib.ExitStack() as others:
        for _ in range(4):
            others.enter_context(running("echo ready; read -r line", shell))
        status, output = run(*job, env=shell)
    assert status == 0, output
    assert trace.read_bytes().startswith(b"nearside trace")


@contextlib.contextmanager
def running(script, env):
    argv = [BINARY, "run", "--", "sh", "-c", script]
    with subprocess.Popen(argv, env=clean_env(env), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        try:
            yield job, job.stdout.readline().split()
        finally:
            job.kill()


@pytest.mark.parametrize("place", ["file", "object"])
def test_a_damaged_trace_is_replaced_and_a_short_run_replaces_nothing(direct, start, bucket, tmp_path, place):
    file, key = tmp_path / "job.trace", f"/{bucket}/job.trace"
    settings = {"prefetch.trace": str(file) if place == "file" else f"s3:/{key}"}
    paths = [f"/{bucket}/{name}" for name in "abcdefgh"]
    for path in paths:
        seed(direct, path, 10)

    def after_reading(paths):
        proxy = start(settings)
        assert all(proxy.client.get(path).status == 200 for path in paths)
        assert proxy.process.stop() == 0
        return file.read_bytes() if place == "file" else direct.get(key).body

    damaged = b"nearside trace 1\ncut"
    file.write_bytes(damaged), direct.put(key, damaged)
    whole = after_reading(paths)
    assert whole != damaged and whole == after_reading(paths[:2]) == after_reading([])


def test_a_trace_stays_within_a_keys_paths(direct, start, wire, bucket, tmp_path):
    settings = {"prefetch.trace": str(tmp_path / "job.trace")}
    mine, theirs = [f"/{bucket}/mine/a", f"/{bucket}/mine/b"], f"/{bucket}/theirs/c"
    first = start(settings)
    for path in (*mine, theirs):
        assert seed(direct, path, 10) == first.client.get(path).body
    first.process.stop()
    wire.take()
    key = {"access_key_id": "a", "secret_access_key": "s", "paths": [f"{bucket}/mine/"]}
    proxy = start(settings | {f"auth.keys.a.{field}": value for field, value in key.items()})
    time.sleep(0.3)
    assert wire.take() == []
    assert proxy.client.but(access_key="a", secret_key="s").get(mine[0]).status == 200
    wait_until(lambda: any(each.target == mine[1] for each in wire.log), "the next step")
    assert theirs not in {each.target for each in wire.take()}
