"""The Python package: its context manager, its life in a notebook, and the wheel that carries it."""

import subprocess
import sys
import textwrap
import time
import zipfile
from pathlib import Path

import pytest
from clients import Target, wrapped
from rig.deploy import ROOT, tool
from rig.proxy import BINARY
from rig.store import ACCESS_KEY, SECRET_KEY
from rig.wire import body_bytes

USES = """
import os, sys, boto3, deltalake, duckdb, lance, nearside, polars, pyarrow.fs, pyarrow.parquet, pyogrio, pyogrio.raw, s3fs
bucket, endpoint, httpfs = sys.argv[1:]
url = f"s3://{bucket}/"
with nearside.Proxy({"freshness.table_formats": False}, endpoint=endpoint, max_age="1m") as proxy:
    options, db = proxy.storage_options(), duckdb.connect()
    db.execute(httpfs).execute(proxy.duckdb_secret())
    pyogrio.set_gdal_config_options(proxy.gdal_options())
    print(*map(len, [
        polars.scan_parquet(url + "rows.parquet", storage_options=options).collect(),
        deltalake.DeltaTable(url + "delta", storage_options=options).to_pyarrow_table(),
        lance.dataset(url + "rows.lance", storage_options=options).to_table(),
        s3fs.S3FileSystem(**proxy.fsspec_options()).cat(url + "rows.txt").split(),
        boto3.client("s3", **proxy.boto3_options()).get_object(Bucket=bucket, Key="rows.txt")["Body"].read().split(),
        pyarrow.parquet.read_table(f"{bucket}/rows.parquet", filesystem=pyarrow.fs.S3FileSystem(**proxy.pyarrow_options())),
        db.sql(f"FROM '{url}rows.parquet'").fetchall(),
        pyogrio.raw.read(f"/vsis3/{bucket}/rows.geojson")[2],
    ]), proxy.stats()["reads"]["hit"] > 0, "causes" in proxy.explain())
try:
    nearside.Proxy(upstream="memory://", memory="plenty").start()
except nearside.StartError as error:
    print(error, flush=True)
os._exit(0)
"""


def test_each_client_takes_its_options(store, bucket, tmp_path):
    wrapped.prepare(Target(store.client.url, ACCESS_KEY, SECRET_KEY, bucket))
    (tmp_path / "nearside").symlink_to(BINARY)
    env = {"HOME": str(tmp_path), "PATH": f"{tmp_path}:/usr/bin:/bin", "PYTHONPATH": str(ROOT / "python")}
    env |= {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY, "PYTHONDONTWRITEBYTECODE": "1"}
    counts, error = tool(sys.executable, "-c", USES, bucket, store.client.url, wrapped.httpfs(), env=env).split("\n", 1)
    assert counts == "3 " * 8 + "True True" and "cache.memory" in error


RULES = """
import os, sys, boto3, botocore.config, nearside, polars, pytest
bucket = sys.argv[1]
with nearside.Proxy() as proxy:
    assert len(polars.read_parquet(f"s3://{bucket}/rows.parquet", storage_options=proxy.storage_options())) == 3
    unsigned = {"config": botocore.config.Config(signature_version=botocore.UNSIGNED)}
    for other in {"aws_access_key_id": "nearside", "aws_secret_access_key": "nearside"}, unsigned:
        with pytest.raises(Exception, match="AccessDenied"):
            boto3.client("s3", **proxy.boto3_options() | other).get_object(Bucket=bucket, Key="rows.txt")
os.environ["AWS_PROFILE"] = "missing"
with pytest.warns(match="no profile missing"):
    nearside.Proxy().start().stop()
"""


def test_it_follows_the_rules_of_run(store, bucket, login, tmp_path):
    wrapped.prepare(Target(store.client.url, ACCESS_KEY, SECRET_KEY, bucket))
    (tmp_path / "nearside").symlink_to(BINARY)
    env = {
        "PATH": f"{tmp_path}:/usr/bin:/bin",
        "PYTHONPATH": str(ROOT / "python"),
        "AWS_ENDPOINT_URL_S3": store.client.url,
    }
    tool(sys.executable, "-B", "-c", RULES, bucket, env=login("process") | env)


@pytest.mark.parametrize(
    "arguments, made",
    [
        ("disk_path=None, settings={'cache.disk_path': None}", []),
        ("disk_path=[Path('a'), 'b,c']", ["a", "b,c"]),
        ("{'cache.disk_path': (Path('a'), 'é')}", ["a", "é"]),
        ("{'max_age': '1h'}", ["refused"]),
    ],
)
def test_settings_take_none_and_lists_and_refuse_a_bare_name(tmp_path, arguments, made):
    (tmp_path / "nearside").symlink_to(BINARY)
    (tmp_path / "work").mkdir()
    env = {"HOME": str(tmp_path), "PATH": f"{tmp_path}:/usr/bin:/bin", "PYTHONPATH": str(ROOT / "python")}
    env |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:1", "AWS_ACCESS_KEY_ID": "any", "AWS_SECRET_ACCESS_KEY": "any"}
    script = f"""
import os, nearside
from pathlib import Path
os.chdir(Path.home() / "work")
try:
    nearside.Proxy({arguments}, upstream="memory://").start().stop()
except ValueError:
    Path("refused").touch()
"""
    tool(sys.executable, "-B", "-c", script, env=env)
    assert sorted(each.name for each in (tmp_path / "work").iterdir()) == made


PRELUDE = """
import json, os, signal, subprocess, sys, threading, time, warnings
from pathlib import Path
import nearside, pytest
from nearside import Proxy
bucket, store = sys.argv[1:]
url = f"s3://{bucket}/rows.txt"

def children():
    "The process ids of the proxies, zombies among them."
    return sorted(int(pid) for each in Path("/proc/self/task").glob("*/children") for pid in each.read_text().split())

def holdings():
    return len(children()), len(os.listdir("/proc/self/fd")), len(os.listdir(os.environ["TMPDIR"]))

def client(options={}):
    import boto3, botocore.config
    return boto3.Session().client("s3", config=botocore.config.Config(retries={"max_attempts": 0}), **options)

def read(options={}, key="rows.txt"):
    return client(options).get_object(Bucket=bucket, Key=key)["Body"].read()
"""


@pytest.fixture
def notebook(wire, direct, bucket, login, tmp_path):
    """Runs a script for a user who has logged in to the store, which is behind `wire`, and gives its output."""
    direct.put(f"/{bucket}/rows.txt", b"old")
    (tmp_path / "nearside").symlink_to(BINARY)
    (tmp_path / "tmp").mkdir()
    url = f"http://127.0.0.1:{wire.port}"
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "PYTHONPATH": str(ROOT / "python"), "TMPDIR": str(tmp_path / "tmp")}
    env |= {"AWS_ENDPOINT_URL": url, "AWS_EC2_METADATA_DISABLED": "true"}

    def notebook(script, how="fixed"):
        return tool(sys.executable, "-B", "-c", PRELUDE + textwrap.dedent(script), bucket, url, env=login(how) | env)

    return notebook


@pytest.mark.parametrize(
    "cell",
    [
        "proxy = Proxy().start()",
        "proxy = Proxy().start(); history.append(proxy)",
        "proxy = Proxy(max_age=f'{turn}s').start()",
        "proxy = Proxy(snapshot=True).start(); options = proxy.storage_options()",
        "options = Proxy(max_age=f'{turn}s').start().storage_options()",
        "os.environ['AWS_SESSION_TOKEN'] = str(turn); proxy = Proxy().start()",
        "Proxy().start().duckdb_secret()",
        "Proxy(snapshot=True).start().duckdb_secret()",
        "Proxy(environment=True, max_age=f'{turn}s').start()",
    ],
)
def test_a_cell_that_is_run_again_leaks_nothing(notebook, cell):
    """With this login each proxy has a temporary folder too."""
    script = f"""
        history, seen = [], set()
        for turn in range(4):
            {cell}
            seen.add(holdings())
        assert len(seen) == 1 and len(children()) == 1, seen
    """
    notebook(script, "role")


@pytest.mark.parametrize("again", ["", "max_age='1s'", "snapshot=True"])
def test_the_next_start_is_warm(notebook, wire, direct, bucket, again):
    size = 4 << 20
    direct.put(f"/{bucket}/large.bin", bytes(size))
    time.sleep(1.1)
    notebook(f"""
        proxy = Proxy().start()
        read(proxy.boto3_options(), "large.bin")
        proxy = Proxy({again}).start()
        assert len(read(proxy.boto3_options(), "large.bin")) == {size}
        proxy.stop()
    """)
    assert size <= body_bytes(wire.take()) < 1.1 * size


def test_equal_starts_share_a_process_until_the_last_stops(notebook):
    notebook("""
        nothing = holdings()
        proxy = Proxy(max_age="1s", memory="64MiB").start()
        copied = dict(proxy.boto3_options())
        proxy = Proxy(memory="64MiB", max_age="1s").start()
        other = Proxy(memory="64MiB", max_age="1s").start()
        assert "requests" in other.stop() and len(children()) == 1
        assert read(copied) == b"old"
        assert "nearside: 1 request" in proxy.stop() and holdings() == nothing
    """)


def test_a_proxy_that_may_be_in_use_goes_on(notebook):
    notebook("""
        import copy, pickle
        unnamed = client(dict(Proxy(max_age="1s").start().boto3_options()))
        options = Proxy(max_age="2s").start().boto3_options()
        named = Proxy(max_age="3s").start()
        proxy = Proxy(max_age="4s").start()
        before_another_store = dict(proxy.boto3_options())
        proxy = Proxy(upstream="memory://").start()
        Proxy(max_age="2s").start().stop()
        with Proxy(max_age="1s") as block:
            assert block.stats()["requests"] == 0 and len(children()) == 6
        assert unnamed.get_object(Bucket=bucket, Key="rows.txt")["Body"].read() == b"old"
        assert read(options) == read(named.boto3_options()) == read(before_another_store) == b"old"
        assert type(pickle.loads(pickle.dumps(options))) is type(copy.deepcopy(options)) is dict
    """)


def test_a_new_snapshot_sees_the_present(notebook):
    notebook("""
        time.sleep(1.1)
        first = Proxy(snapshot=True).start()
        assert read(first.boto3_options()) == b"old"
        client().put_object(Bucket=bucket, Key="rows.txt", Body=b"new")
        second, plain = Proxy(snapshot=True).start(), Proxy(snapshot=False).start()
        assert read(first.boto3_options()) == b"old"
        assert read(second.boto3_options()) == read(plain.boto3_options()) == b"new"
        client().put_object(Bucket=bucket, Key="rows.txt", Body=b"newer")
        assert read(plain.boto3_options()) == b"newer"
    """)


@pytest.mark.parametrize(
    "change",
    [
        "os.environ['VAULT_ROLE'] = 'other'",
        "os.chdir('tmp')",
        "Path('given.toml').write_text('[freshness]')",
        "Path('.aws/credentials').write_text('[other]')",
        "Path('.config/nearside/nearside.toml').write_text('[freshness]')",
        "os.kill(*children(), signal.SIGKILL); os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)",
    ],
)
def test_a_start_shares_no_proxy_that_would_differ(notebook, change):
    notebook(f"""
        os.chdir(Path.home())
        Path(".config/nearside").mkdir(parents=True)
        Path("given.toml").touch()
        proxy = Proxy(config=Path.home() / "given.toml").start()
        first = children()
        {change}
        proxy = Proxy(config=Path.home() / "given.toml").start()
        assert len(children()) == 1 and children() != first and read(proxy.boto3_options()) == b"old"
    """)


def test_a_start_after_a_failed_login_tries_again(notebook):
    script = """
        config, login = Path.home() / ".aws/config", Path.home() / "logged-in"
        config.write_text(config.read_text().replace("credential_process =", f"credential_process = test -e {login} &&"))
        with pytest.warns(match="start again") as warned:
            proxy = Proxy().start()
        assert warned[0].filename == "<string>"
        login.touch()
        proxy = Proxy().start()
        assert read(proxy.boto3_options()) == b"old" and len(children()) == 1
    """
    notebook(script, "process")


def test_a_start_that_fails_leaves_nothing(notebook):
    script = """
        os.environ["AWS_PROFILE"] = "missing"
        nothing, before = holdings(), dict(os.environ)
        with pytest.raises(nearside.StartError, match="cache.memory"):
            Proxy(environment=True, memory="plenty").start()
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="no profile missing"), Proxy(environment=True):
            pass
        assert holdings() == nothing and os.environ == before

        os.environ["AWS_PROFILE"] = "work"
        (Path.home() / ".aws/config").write_text(f"[profile work]\\ncredential_process = kill -INT {os.getpid()}; sleep 60")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        began = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            Proxy().start()
        assert holdings() == nothing and time.monotonic() < began + 4
    """
    notebook(script, "profile")


def test_a_killed_proxy_starts_again(notebook):
    notebook("""
        proxy = Proxy(environment=True).start()
        os.kill(*children(), signal.SIGKILL)
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        assert "stopped" in repr(proxy)
        assert proxy.start() is proxy and read() == b"old" and proxy.stats()["requests"] == len(children()) == 1
    """)


def test_threads_share_one_process(notebook):
    notebook("""
        from concurrent.futures import ThreadPoolExecutor
        nothing, before = holdings(), dict(os.environ)
        with ThreadPoolExecutor(6) as pool:
            proxies = list(pool.map(lambda _: Proxy(environment=True).start(), range(6)))
        assert len(children()) == 1 and proxies[0].stats()["requests"] == 0
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(Proxy.stop, proxies))
        assert holdings() == nothing and os.environ == before
    """)


def test_a_proxy_that_is_collected_during_a_start_ends_too(notebook):
    notebook("""
        import gc
        gc.disable()
        proxy = Proxy(max_age="1s").start()
        proxy.cycle = proxy
        proxy = Proxy(max_age="2s").start()
        sys.addaudithook(lambda event, _: event == "subprocess.Popen" and gc.collect())
        signal.alarm(30)
        with Proxy():
            assert len(children()) == 2
    """)


def test_a_forked_worker_leaves_its_parents_proxy_alone(notebook):
    notebook("""
        import multiprocessing
        def work():
            assert read() == b"old" and proxy.stats()["requests"] == 1
            own = Proxy(environment=True).start()
            assert own.endpoint != proxy.endpoint and read() == b"old" and proxy.stats()["requests"] == 1
            proxy.stop(), own.stop()
            assert "AWS_ENDPOINT_URL_S3" not in os.environ
        proxy = Proxy(environment=True).start()
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start(), worker.join()
        assert worker.exitcode == 0 and read() == b"old"
        idle = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60], daemon=True)
        idle.start()
        assert "nearside: 2 requests" in proxy.stop() and idle.is_alive()
    """)


def test_a_worker_that_outlives_its_parent_keeps_no_proxy(notebook, tmp_path):
    proxy = notebook("""
        proxy = Proxy().start()
        print(*children(), flush=True)
        if os.fork() == 0:
            os.closerange(0, 3)
            signal.alarm(30)
            while not (Path.home() / "over").exists():
                time.sleep(0.05)
        os._exit(0)
    """)
    deadline = time.monotonic() + 10
    while is_alive(int(proxy)) and time.monotonic() < deadline:
        time.sleep(0.05)
    has_ended = not is_alive(int(proxy))
    (tmp_path / "over").touch()
    assert has_ended


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_ipythons_history_keeps_no_outdated_proxy(notebook):
    """The stand-in keeps a cell's value in each place where IPython's display hook does."""
    notebook("""
        from types import SimpleNamespace
        out = {1: "another value"}
        shell = SimpleNamespace(user_ns={"_oh": out}, user_ns_hidden={}, displayhook=SimpleNamespace())
        sys.modules["IPython"] = SimpleNamespace(get_ipython=lambda: shell)
        def show(value):
            number = len(out) + 1
            out[number] = shell.displayhook._ = value
            for names in shell.user_ns, shell.user_ns_hidden:
                names.update({"_": value, f"_{number}": value})

        before = dict(os.environ)
        show(Proxy(upstream="memory://").start())
        for turn in range(3):
            proxy = Proxy(environment=True, snapshot=True).start()
            assert len(children()) == 2 and shell.user_ns["_"] is shell.displayhook._
            show(proxy.storage_options()), show(proxy)
        shell.user_ns["_mine"] = proxy
        Proxy(snapshot=True).start().stop()
        assert shell.user_ns["_mine"] is proxy and "snapshot=True" in repr(out[4]) and "aws_region" in out[3]
        proxy.stop(), out[2].stop()
        assert not children() and os.environ == before and out[1] == "another value"
    """)


@pytest.mark.parametrize("how", ["fixed", "process", "web identity"])
def test_the_environment_is_what_run_gives_its_command(notebook, how):
    script = """
        import re
        os.environ.update({"odd.name": "a\\nb=c", "PWD": "/stale", "HTTPS_PROXY": "http://127.0.0.1:1"})
        os.environ.update(NO_PROXY="127.0.0.1,\\n'é'")
        os.environb[b"NOT_UTF_8"] = b"\\xff"
        before = dict(os.environ)
        dump = "import json, os; print(json.dumps(dict(os.environ)))"
        of_run = json.loads(subprocess.check_output(["nearside", "run", "--", sys.executable, "-c", dump]))
        def without_chance(variables):
            return {name: re.sub(r"nearside-\\w+|[0-9a-f]{40,}|:\\d+", "", value) for name, value in variables.items()}

        with pytest.raises(ZeroDivisionError), Proxy({"auth.admin_token": "t0ken"}, environment=True) as proxy:
            assert without_chance(os.environ) == without_chance(of_run)
            assert "AWS_WEB_IDENTITY_TOKEN_FILE" not in os.environ
            assert read() == b"old" and proxy.stats()["requests"] == 1
            os.environ["MINE"] = os.environ["AWS_ENDPOINT"] = "set in the block"
            1 / 0
        assert os.environ == before | {"MINE": "set in the block"}
        with Proxy():
            assert os.environ == before | {"MINE": "set in the block"}
    """
    notebook(script, how)


@pytest.mark.parametrize("how", ["fixed", "web identity"])
def test_an_inner_proxy_fronts_the_real_store(notebook, how):
    script = """
        before = dict(os.environ)
        with Proxy(environment=True) as outer:
            of_outer = dict(os.environ)
            with Proxy(environment=True) as inner, Proxy() as plain:
                assert read() == read(plain.boto3_options()) == b"old"
                assert [each.stats()["requests"] for each in (outer, inner, plain)] == [0, 1, 1]
            assert os.environ == of_outer
            last = Proxy(environment=True).start()
        assert read() == b"old" and last.stats()["requests"] == 1
        last.stop()
        assert os.environ == before
    """
    notebook(script, how)


def test_a_cell_that_sets_the_environment_can_be_run_again(notebook):
    script = """
        before = dict(os.environ)
        for flags in {}, {}, {"max_age": "1s"}, {"endpoint": store}:
            proxy = Proxy(environment=True, **flags).start()
            assert read() == b"old" and os.environ["NEARSIDE_ENDPOINT_URL"] == proxy.endpoint
        assert len(children()) == 1
        options = proxy.boto3_options()
        proxy = Proxy(endpoint=store).start()
        assert os.environ == before and read(options) == b"old"

        proxy = Proxy(environment=True).start()
        os.environ["AWS_ENDPOINT_URL_S3"] = "http://127.0.0.1:1"
        proxy = Proxy(environment=True).start()
        assert "127.0.0.1:1" in proxy.stats()["upstreams"][0]["store"]
        proxy.stop()
        assert os.environ == before | {"AWS_ENDPOINT_URL_S3": "http://127.0.0.1:1"}
    """
    notebook(script, "role")


@pytest.mark.parametrize("how", ["fixed", "process"])
@pytest.mark.parametrize(
    "reader",
    [
        "fsspec.filesystem('s3').cat(url)",
        "pyarrow.parquet.read_table(f's3://{bucket}/rows.parquet')",
    ],
)
def test_a_read_without_options_follows_the_environment(notebook, store, bucket, reader, how):
    wrapped.prepare(Target(store.client.url, ACCESS_KEY, SECRET_KEY, bucket))
    script = f"""
        import {reader.partition("(")[0].rpartition(".")[0]}
        {reader}
        for turn in range(2):
            with Proxy(environment=True) as proxy:
                {reader}
                assert proxy.stats()["requests"] > 0, turn
        {reader}
    """
    notebook(script, how)


def test_polars_follows_the_environment_and_its_frames_outlast_a_second_start(notebook, store, bucket):
    wrapped.prepare(Target(store.client.url, ACCESS_KEY, SECRET_KEY, bucket))
    script = """
        import polars
        table = f"s3://{bucket}/rows.parquet"
        proxy = Proxy().start()
        frames = [polars.scan_parquet(table, storage_options=proxy.storage_options()), polars.scan_parquet(table)]
        proxy = Proxy(environment=True).start()
        for frame in frames:
            before = proxy.stats()["requests"]
            assert len(frame.collect()) == 3 and proxy.stats()["requests"] > before
    """
    notebook(script, "process")


def test_results_are_data_and_read_as_the_programs_text(notebook):
    notebook("""
        import pickle, pprint
        def program(*words):
            return subprocess.check_output(["nearside", *words, "--admin", proxy.admin_url], text=True).rstrip()

        key = "a b+c&d%2F é"
        client().put_object(Bucket=bucket, Key=key, Body=b"odd")
        with Proxy() as proxy:
            read(proxy.boto3_options(), key)
            stats, advice, one = proxy.stats(), proxy.explain(), proxy.explain(f"s3://{bucket}/{key}")
            assert json.loads(json.dumps(stats))["requests"] == pickle.loads(pickle.dumps(stats))["requests"] == 1
            assert repr(stats) == str(stats) == pprint.pformat(stats) and "\\nrequests   1," in repr(stats)
            assert advice == json.loads(program("explain", "--json")) and repr(advice) == program("explain")
            assert one.keys() == json.loads(program("explain", f"s3://{bucket}/{key}", "--json")).keys()
            assert key in repr(one) and key in json.dumps(one, ensure_ascii=False)
            assert "\\nrequests   1," in repr(proxy.report()) and repr(proxy.report()).endswith(repr(advice))
            with pytest.raises(ValueError, match="s3://BUCKET/KEY"):
                proxy.explain("--json")
        report = proxy.report()
        assert isinstance(report, str) and repr(report) == report and report.startswith("nearside: 1 request")
        assert proxy.stop() == "" and proxy.report() == report
        with pytest.raises(OSError, match="has stopped"):
            proxy.stats()
        stopped = proxy.start().stop()
        assert repr(stopped) == stopped == proxy.report() != report
    """)


def test_the_object_shows_its_settings_and_no_secret(notebook):
    notebook("""
        proxy = Proxy({"auth.admin_token": "t0ken", "freshness.range_max_age": "1m"}, max_age="1h", quiet=False)
        call = "nearside.Proxy({'auth.admin_token': ..., 'freshness.range_max_age': '1m'}, max_age='1h')"
        assert repr(proxy) == f"<{call}: not started>" and not hasattr(proxy, "endpoint")
        with proxy:
            assert str(proxy) == f"<{call}: running at {proxy.endpoint}, status page at {proxy.admin_url}>"
            assert b"t0ken" not in Path(f"/proc/{children()[0]}/cmdline").read_bytes()
        assert repr(proxy) == f"<{call}: stopped>"
        assert "hunter2" not in repr(Proxy(endpoint="http://me:hunter2@127.0.0.1:1"))
        with pytest.raises(ValueError, match="hidden"):
            eval(call)
    """)


def test_a_snapshot_is_proposed_as_python(notebook, wire):
    wire.latency = 0.05
    notebook("""
        keys = [f"train/{number:04}.jpg" for number in range(20)]
        s3 = client()
        for key in keys:
            s3.put_object(Bucket=bucket, Key=key, Body=b"image")
        time.sleep(1.1)
        with Proxy(environment=True, memory="64MiB", list_max_age="1m") as proxy:
            s3 = client()
            for key in keys * 3:
                s3.get_object(Bucket=bucket, Key=key)["Body"].read()
            advice = proxy.explain()
        call = "nearside.Proxy(environment=True, memory='64MiB', snapshot=True)"
        assert call in repr(advice) and call in proxy.report(), (advice, proxy.report())
    """)


def test_quiet_and_report_are_flags_too(notebook):
    notebook("""
        with Proxy(quiet=True, report=Path.home() / "report.json") as proxy:
            read(proxy.boto3_options())
        assert proxy.report() == "" and json.loads((Path.home() / "report.json").read_text())
    """)


@pytest.mark.timeout(900)
def test_the_wheel_installs_the_program_and_the_module(store, bucket, tmp_path):
    """A debug build, which the Rust tests have mostly compiled already."""
    subprocess.run(
        ["maturin", "build", "--quiet", "--strip", "--profile", "dev", "--out", tmp_path], cwd=ROOT, check=True
    )
    (wheel,) = tmp_path.glob("nearside-*.whl")
    assert "nearside/py.typed" in zipfile.ZipFile(wheel).namelist()
    tool(sys.executable, "-m", "venv", tmp_path / "venv")
    tool(tmp_path / "venv/bin/pip", "install", "--no-index", wheel)
    env = {"HOME": str(tmp_path), "AWS_ENDPOINT_URL": store.client.url}
    env |= {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
    wrapped.prepare(Target(store.client.url, ACCESS_KEY, SECRET_KEY, bucket))
    query = sys.executable, "-c", wrapped.script("polars", bucket)
    assert tool(tmp_path / "venv/bin/nearside", "run", "--", *query, env=env) == "rows: 3\n"
    starts = "import nearside\nwith nearside.Proxy() as proxy: print(proxy.stats()['requests'])"
    assert tool(tmp_path / "venv/bin/python", "-c", starts, env=env) == "0\n"
