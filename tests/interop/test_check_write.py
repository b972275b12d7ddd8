"""`check --write` passes on real stores, names the fault of one that has any, and leaves nothing behind."""

import signal
import threading

import pytest
from rig.azurite import Azurite
from rig.mock import Mock
from rig.process import Process
from rig.proxy import BINARY, run, s3_upstream

TRIALS = {"writes", "ranges", "If-None-Match", "If-Match", "listings", "multipart uploads", "deletes", "cleaning up"}


def marked(output, mark):
    return {line[9:].partition(": ")[0] for line in output.splitlines() if line.startswith(mark + " ")}


def left_in(client, bucket):
    return [key for what in ("versions", "uploads") for key in client.get(f"/{bucket}?{what}").fields("Key")]


def relay(direct, change):
    """A store that is MinIO, but for what `change` does to each request."""

    def answer(asked):
        passed_on = "range", "if-match", "if-none-match"
        asked.headers = {name: value for name, value in asked.headers.items() if name in passed_on}
        if own_answer := change(asked):
            return own_answer
        reply = direct.send(asked.method, asked.target, asked.headers, asked.body)
        return reply.status, reply.headers, reply.body

    return Mock(answer)


@pytest.mark.parametrize("has_versions", [False, True])
def test_minio_passes(direct, configure, bucket, has_versions):
    if has_versions:
        enabled = b"<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>"
        assert direct.put(f"/{bucket}?versioning", enabled).status == 200
    assert direct.put(f"/{bucket}/tmp/precious", b"kept").status == 200
    status, output = run("check", "--config", configure().config, "--write", f"s3://{bucket}/tmp")
    assert status == 0 and marked(output, "ok") >= TRIALS and f"s3://{bucket}/tmp/nearside-check-" in output, output
    assert left_in(direct, bucket) == ["tmp/precious"]


def test_azurite_passes(configure, tmp_path):
    azurite = Azurite(tmp_path)
    try:
        container = azurite.new_container()
        proxy = configure(azurite.upstream(f"az://{container}"))
        status, output = run("check", "--config", proxy.config, "--write")
        assert status == 0 and marked(output, "ok") >= TRIALS, output
        assert proxy.start().client.get(f"/{container}?list-type=2").fields("Key") == []
    finally:
        azurite.process.kill()


def test_a_directory_passes(tmp_path):
    (tmp_path / "lake").mkdir()
    status, output = run("check", "--upstream", f"file://{tmp_path}", "--write", "s3://lake")
    assert status == 0 and marked(output, "ok") >= TRIALS, output


@pytest.mark.parametrize(
    "ignored, failed, reason",
    [
        ("if-none-match", {"If-None-Match", "multipart uploads"}, "overwrite each other's commit"),
        ("if-match", {"If-Match"}, "outdated ETag succeeded"),
        ("range", {"ranges", "multipart uploads"}, "bytes=2-4 got 200"),
    ],
)
def test_a_store_that_ignores_a_header_fails_with_the_reason(direct, configure, bucket, ignored, failed, reason):
    with relay(direct, lambda asked: asked.headers.pop(ignored, None) and None) as store:
        config = configure(s3_upstream(store.server_port, url=f"s3://{bucket}/under/")).config
        status, output = run("check", "--config", config, "--write")
    assert status == 1 and marked(output, "FAILED") == failed and reason in output, output
    assert left_in(direct, bucket) == []


@pytest.mark.parametrize(
    "is_hit, status, code, failed",
    [
        (lambda asked: asked.path.endswith("/race") and asked.method == "PUT", 500, "InternalError", "If-None-Match"),
        (lambda asked: asked.body == b"second", 200, "InternalError", "If-None-Match"),
        (lambda asked: "uploadId" in asked.query and asked.headers, 412, "PreconditionFailed", "multipart uploads"),
    ],
    ids=["race", "error_in_a_200", "every_completion"],
)
def test_an_error_is_no_proof_of_a_condition(direct, configure, bucket, is_hit, status, code, failed):
    error = status, {}, f"<Error><Code>{code}</Code></Error>".encode()
    with relay(direct, lambda asked: is_hit(asked) and error) as store:
        config = configure(s3_upstream(store.server_port, url=f"s3://{bucket}")).config
        _, output = run("check", "--config", config, "--write")
    assert marked(output, "FAILED") == {failed} and left_in(direct, bucket) == [], output


def test_a_key_that_may_not_write_gets_one_failure(direct, configure, bucket):
    refusal = 403, {}, b"<Error><Code>AccessDenied</Code></Error>"
    with relay(direct, lambda asked: asked.method != "GET" and refusal) as store:
        config = configure(s3_upstream(store.server_port, url=f"s3://{bucket}")).config
        status, output = run("check", "--config", config, "--write")
    assert status == 1 and marked(output, "FAILED") == {"writes"} and "AccessDenied" in output, output


def test_nothing_is_written_unless_a_bucket_is_named(configure, wire):
    status, output = run("check", "--config", configure().config, "--write")
    assert status == 1 and "--write s3://BUCKET" in output and {each.method for each in wire.take()} == {"GET"}


def test_an_interrupted_check_cleans_up(direct, configure, bucket, tmp_path):
    at_a_part, is_over = threading.Event(), threading.Event()

    def hold_parts(asked):
        if "partNumber" in asked.query:
            at_a_part.set()
            is_over.wait(30)

    with relay(direct, hold_parts) as store:
        config = configure(s3_upstream(store.server_port, url=f"s3://{bucket}")).config
        check = Process([BINARY, "check", "--config", config, "--write"], tmp_path / "log")
        assert at_a_part.wait(30) and len(left_in(direct, bucket)) > 5
        check.child.send_signal(signal.SIGINT)
        assert check.child.wait(30) == 1 and left_in(direct, bucket) == []
        is_over.set()
