"""What other services do differently, against mocks written from their references."""

import json
import random
import re
import threading
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import boto3
import pytest
from clients import Target, boto3_client, programs
from rig.azurite import KEY
from rig.mock import Mock
from rig.proxy import run, s3_upstream
from rig.s3 import Client
from rig.steps import MiB, blob, seed
from rig.store import ACCESS_KEY, SECRET_KEY
from rig.wire import body_bytes

DATE = "Mon, 03 Feb 2020 04:05:06 GMT"
CREATE_ONLY = "cf-copy-destination-if-none-match"


@pytest.mark.timeout(900)  # the first run installs the client
def test_no_delta_commit_is_lost_with_a_stores_own_copy_condition(direct, start, bucket, tmp_path):
    one_at_a_time, refusals = threading.Lock(), []

    def r2(asked):
        kept = {name: value for name, value in asked.headers.items() if name in ("range", "x-amz-copy-source")}
        with one_at_a_time:
            if CREATE_ONLY in asked.headers and direct.head(asked.target).status == 200:
                refusals.append(asked)
                return 412, {}, b"<Error><Code>PreconditionFailed</Code></Error>"
            reply = direct.send(asked.method, asked.target, kept, asked.body)
        return reply.status, dict(reply.headers.items()), reply.body

    with Mock(r2) as store:
        proxy = start(s3_upstream(store.server_port))
        acknowledged = programs.run("delta_appends.py", Target(proxy.client.url, "any", "any", bucket), tmp_path)
    assert int(acknowledged) >= 30 and refusals, "the writers must have raced"


class DataLake:
    """Azure with a hierarchical namespace: real directories, `/` sorted first, and no `startFrom`."""

    def __init__(self, files, batch=7):
        self.files, self.batch = set(files), batch
        self.directories = {name[:at] for name in files for at, each in enumerate(name) if each == "/"}

    def __call__(self, asked):
        name, query = asked.path.removeprefix("/lake").strip("/"), asked.query
        if query.get("restype") == "account":
            return 200, {"x-ms-is-hns-enabled": "true"}, b""
        if query.get("comp") == "list":
            return self.list(query)
        if asked.method == "PUT":
            (self.directories if asked.headers.get("x-ms-meta-hdi_isfolder") else self.files).add(name)
            return 201, {"etag": '"1"'}, b""
        if name not in self.files | self.directories:
            return 404, {"x-ms-error-code": "BlobNotFound"}, b""
        if asked.method == "DELETE":
            self.files.discard(name), self.directories.discard(name)
            return 202, {}, b""
        kind = "file" if name in self.files else "directory"
        return 200, {"etag": '"1"', "last-modified": DATE, "x-ms-resource-type": kind}, b""

    def list(self, query):
        assert "startFrom" not in query and query.get("delimiter", "/") == "/"
        prefix, first = query.get("prefix", ""), int(query.get("marker", 0))
        names = sorted(self.files | self.directories, key=lambda name: name.replace("/", "\0"))
        names = [name for name in names if name.startswith(prefix)]
        names = [name for name in names if "delimiter" not in query or "/" not in name[len(prefix) :]]
        end = first + min(int(query["maxresults"]), self.batch)

        def entry(name):
            kind = "file" if name in self.files else "directory"
            if kind == "directory" and "delimiter" in query:
                return f"<BlobPrefix><Name>{escape(name)}/</Name></BlobPrefix>"
            fields = f"<Last-Modified>{DATE}</Last-Modified><Etag>1</Etag><Content-Length>0</Content-Length>"
            fields += "<Content-MD5/>" * 20  # as many as Azure's other properties
            return f"<Blob><Name>{escape(name)}</Name><Properties>{fields}<ResourceType>{kind}</ResourceType></Properties></Blob>"

        blobs = "".join(map(entry, names[first:end]))
        marker = end if end < len(names) else ""
        return (
            200,
            {},
            f"<EnumerationResults><Blobs>{blobs}</Blobs><NextMarker>{marker}</NextMarker></EnumerationResults>".encode(),
        )


class Blobs:
    """Azure with a flat namespace, and with Put Block From URL, which Azurite lacks."""

    def __init__(self, blobs):
        self.blobs, self.blocks, self.read = blobs, {}, []

    def __call__(self, asked):
        name, query, headers = unquote(asked.path).removeprefix("/lake").strip("/"), asked.query, asked.headers
        described = {"etag": '"1"', "last-modified": DATE}
        if query.get("restype") == "account":
            return 200, {"x-ms-is-hns-enabled": "false"}, b""
        if query.get("comp") == "list":
            lake = DataLake([])
            lake.files = set(self.blobs)
            return lake.list(query)
        if query.get("comp") == "block":
            data = asked.body
            if source := headers.get("x-ms-copy-source"):
                assert headers["x-ms-source-if-match"] == '"1"'
                first, last = map(int, re.findall(r"\d+", headers["x-ms-source-range"]))
                data = self.blobs[urlsplit(source).path.removeprefix("/lake/")][0][first : last + 1]
            self.blocks[name, query["blockid"]] = data
            return 201, {}, b""
        if asked.method == "PUT":
            ids = re.findall("<Latest>(.*?)<", asked.body.decode()) if query.get("comp") == "blocklist" else []
            assert not ids or b"<BlockList>" in asked.body
            metadata = {key: value for key, value in headers.items() if key.startswith("x-ms-meta-")}
            self.blobs[name] = b"".join(self.blocks[name, each] for each in ids) or asked.body, metadata
            return 201, described, b""
        if name not in self.blobs:
            return 404, {"x-ms-error-code": "BlobNotFound"}, b""
        data, metadata = self.blobs.pop(name) if asked.method == "DELETE" else self.blobs[name]
        self.read += [name] * (asked.method == "GET")
        return 200, described | metadata, data


def azure(store):
    table = {"url": "az://lake", "endpoint": store.url, "options.account_name": "a", "options.access_key": KEY}
    return {f"upstreams.default.{key}": value for key, value in table.items()}


def test_a_large_listing_on_azure_is_whole(start):
    names = [f"d/{number:05}" for number in range(7000)]
    with Mock(DataLake(names, batch=5000)) as store:
        client = boto3_client(Target(start(azure(store)).client.url, "any", "any", "lake"))
        pages = client.get_paginator("list_objects_v2").paginate(Bucket="lake")
        assert [each["Key"] for page in pages for each in page["Contents"]] == names


@pytest.mark.parametrize("size", [MiB, 17 * MiB], ids=["whole", "in parts"])
def test_azure_copies_by_itself(start, size):
    account = Blobs({"source": (blob(size), {})})
    with Mock(account) as store:
        s3 = boto3_client(Target(start(azure(store)).client.url, "any", "any", "lake"))
        s3.copy({"Bucket": "lake", "Key": "source"}, "lake", "copy")
    assert account.blobs["copy"][0] == blob(size) and "source" not in account.read


def test_listings_of_uploads_read_each_manifest_once(start):
    account = Blobs({})
    with Mock(account) as store:
        via = start(azure(store)).client
        ids = [via.send("POST", f"/lake/{key}?uploads").fields("UploadId")[0] for key in "abc"]
        assert via.get("/lake?uploads").fields("Key") == ["a", "b", "c"]
        assert via.delete(f"/lake/b?uploadId={ids[1]}").status == 204
        account.read.clear()
        assert via.get("/lake?uploads").fields("Key") == ["a", "c"] and account.read == []


def test_a_data_lake_directory_is_a_marker_and_no_file(start):
    lake = DataLake(["table/part"])
    with Mock(lake) as store:
        via = start(azure(store)).client
        keys = "table", "table/", "table/part", "table/part/"
        assert [via.head(f"/lake/{key}").status for key in keys] == [404, 200, 200, 404]
        assert via.get("/lake/table").code == "NoSuchKey"
        assert via.put("/lake/table", b"x", {"if-match": "*"}).status == 404
        assert (via.put("/lake/empty/").status, via.delete("/lake/empty").status) == (200, 204)
        assert lake.directories == {"table", "empty"} and lake.files == {"table/part"}
        listed = [via.get(f"/lake?list-type=2&prefix={each}%2F").fields("Key") for each in ("empty", "table", "none")]
        assert listed == [["empty/"], ["table/part"], []]
        assert via.get("/lake?list-type=2&prefix=..%2Fother%2F").fields("Key") == []
        assert not any(".." in each.path for each in store.log)


def test_a_data_lake_that_throttled_is_asked_again_what_it_is(start):
    lake, is_throttling = DataLake(["a-b", "a/b"]), True
    with Mock(lambda asked: (429, {}, b"") if is_throttling else lake(asked)) as store:
        via = start(azure(store)).client
        assert via.get("/lake?list-type=2&start-after=a").status >= 429
        assert any(each.query.get("restype") == "account" for each in store.log)
        is_throttling = False
        store.log.clear()
        assert via.get("/lake?list-type=2&start-after=a").fields("Key") == ["a-b", "a/b"]
        assert any(each.query.get("restype") == "account" for each in store.log)


def test_a_blob_that_no_url_can_name_is_not_called_absent_or_deleted(start):
    with Mock(DataLake(["Acme-Inc./part"])) as store:
        via = start(azure(store)).client
        assert [via.get("/lake/Acme-Inc./part").status, via.delete("/lake/Acme-Inc./part").status] == [400, 400]
        assert [via.get("/lake/Acme-Inc./par").status, via.delete("/lake/Acme-Inc./par").status] == [404, 204]


@pytest.mark.parametrize("delimiter", ["", "/", "-"])
@pytest.mark.parametrize("size", [1, 3, 1000])
def test_a_data_lake_is_listed_whole_and_in_order(start, delimiter, size):
    dice, words = random.Random(1), ["York", "York Haven", "York-2", "Yorks", "a", "a.b"]
    files = {"/".join([*dice.choices(words, k=dice.randrange(4)), dice.choice(words) + "!"]) for _ in range(70)}
    cut = [name[: name.index(delimiter) + 1] if delimiter and delimiter in name else name for name in files]
    with Mock(DataLake(files)) as store:
        proxy = start(azure(store))
        s3 = boto3_client(Target(proxy.client.url, "any", "any", "lake"))
        found = []
        for page in s3.get_paginator("list_objects_v2").paginate(Bucket="lake", Delimiter=delimiter, MaxKeys=size):
            names = [each["Key"] for each in page.get("Contents", [])]
            found += sorted(names + [each["Prefix"] for each in page.get("CommonPrefixes", [])])
        assert found == sorted(set(cut))
        later = s3.list_objects_v2(Bucket="lake", StartAfter="York-")["Contents"]
        assert [each["Key"] for each in later] == sorted(name for name in files if name > "York-")


def test_azures_refusals_as_s3_spells_them(start):
    def answer(asked):
        if asked.method == "DELETE":
            includes = asked.headers.get("x-ms-delete-snapshots") == "include"
            return (202, {}, b"") if includes else (409, {"x-ms-error-code": "SnapshotsPresent"}, b"")
        if asked.method == "GET":
            return 409, {"x-ms-error-code": "BlobArchived"}, b""
        return 200, {"etag": '"1"', "last-modified": DATE, "x-ms-access-tier": "Archive"}, b""

    with Mock(answer) as store:
        via = start(azure(store)).client
        assert (via.get("/lake/old").status, via.get("/lake/old").code) == (403, "InvalidObjectState")
        assert via.head("/lake/old").headers["x-amz-storage-class"] == "GLACIER"
        assert via.delete("/lake/old").status == 204


def test_gcs_with_a_federated_login_and_a_customer_managed_key(configure, tmp_path):
    def google(asked):
        if asked.path == "/token":
            token = {"access_token": "federated", "issued_token_type": "x", "token_type": "Bearer", "expires_in": 3600}
            return 200, {"content-type": "application/json"}, json.dumps(token).encode()
        assert (asked.headers["authorization"], asked.headers["cache-control"]) == ("Bearer federated", "no-cache")
        described = {"etag": '"1"', "last-modified": DATE, "cache-control": "no-cache, no-store, max-age=0"}
        return 200, described | {"x-goog-encryption-kms-key-name": "projects/p/key"}, b"rows"

    with Mock(google) as store:
        (tmp_path / "subject").write_text("from the cluster")
        login = {"type": "external_account", "audience": "pool", "token_url": f"{store.url}/token"}
        login |= {"subject_token_type": "urn:ietf:params:oauth:token-type:jwt"}
        (tmp_path / "login.json").write_text(json.dumps(login | {"credential_source": {"file": f"{tmp_path}/subject"}}))
        settings = {"upstreams.default.url": "gs://lake", "upstreams.default.endpoint": store.url}
        proxy = configure(settings | {"freshness.max_age": "1h"})
        via = proxy.start(env={"GOOGLE_APPLICATION_CREDENTIALS": f"{tmp_path}/login.json"}).client
        replies = [via.get("/lake/key") for _ in range(2)]
        assert [(each.body, each.headers["x-cache"]) for each in replies] == [(b"rows", "MISS"), (b"rows", "HIT")]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("login_session = arn:aws:iam::111122223333:user/x", "aws login"),
        ("credential_process = no-such-program", "credential_process needs"),
        ("role_arn = arn:aws:iam::1:role/r\nsource_profile = none\nmfa_serial = arn:aws:iam::1:mfa/x", "mfa_serial"),
    ],
    ids=["login", "process", "mfa"],
)
def test_check_says_why_a_profile_gives_no_credentials(store, tmp_path, line, advice):
    (tmp_path / "config").write_text(f"[default]\nregion = us-east-1\n{line}\n")
    env = {"HOME": str(tmp_path), "AWS_CONFIG_FILE": str(tmp_path / "config")}
    status, output = run("check", "--upstream", "s3://", "--endpoint", store.client.url, env=env)
    assert status == 1 and advice in output and "feature" not in output, output


def test_a_role_is_assumed_at_minios_sts(direct, start, wire, store, bucket, path):
    def key(name, **identity):
        fields = {"access_key_id": name, "secret_access_key": f"{name}-secret"} | identity
        return {f"auth.keys.{name}.{field}": value for field, value in fields.items()}

    # MinIO takes any role. Its session policy stands in for what each role may do.
    actions = {"reader": ["s3:GetObject", "s3:ListBucket"], "lister": ["s3:ListBucket"]}
    sessions = []

    def sts(asked):
        form = dict(parse_qsl(asked.body.decode()))
        role = form["RoleArn"].rpartition("/")[2]
        assert f"Credential={ACCESS_KEY}/" in asked.headers["authorization"]
        if role not in actions:
            return (
                403,
                {},
                b"<ErrorResponse><Error><Code>AccessDenied</Code><Message>No.</Message></Error></ErrorResponse>",
            )
        sessions.append(form["RoleSessionName"])
        statement = {"Effect": "Allow", "Action": actions[role], "Resource": ["arn:aws:s3:::*"]}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
        client = boto3.client(
            "sts", "us-east-1", endpoint_url=direct.url, aws_access_key_id=ACCESS_KEY, aws_secret_access_key=SECRET_KEY
        )
        keys = client.assume_role(RoleArn=form["RoleArn"], RoleSessionName=sessions[-1], Policy=policy)["Credentials"]
        fields = "".join(
            f"<{name}>{value.isoformat() if name == 'Expiration' else value}</{name}>" for name, value in keys.items()
        )
        return 200, {}, f"<R><AssumeRoleResult><Credentials>{fields}</Credentials></AssumeRoleResult></R>".encode()

    roles = {"ada": "reader", "bo": "lister", "cy": "reader", "di": "missing"}
    settings = {"freshness.max_age": "1h", "freshness.list_max_age": "1h"}
    for name, role in roles.items():
        settings |= key(name, role_arn=f"arn:aws:iam::123456789012:role/{role}")
    data = seed(direct, path, 4 * MiB)

    # With no stand-in, the proxy asks MinIO itself.
    proxy = start(settings)
    assert Client(proxy.port, "ada", "ada-secret").get(path).body == data
    assume, *reads = wire.take()
    assert assume.method == "POST" and all("x-amz-security-token" in each.headers for each in reads)
    proxy.process.stop()

    with Mock(sts) as narrowing:
        proxy.start(env={"AWS_ENDPOINT_URL_STS": narrowing.url})
        ada, bo, cy, di = (Client(proxy.port, name, f"{name}-secret") for name in roles)
        assert ada.get(path).body == data
        wire.take()
        assert cy.get(path).body == data and body_bytes(wire.take()) < MiB
        assert bo.get(f"/{bucket}?list-type=2").fields("Key") == ["data.bin"]
        assert [bo.head(path).status, bo.get(path).status, bo.get(path, "0-9").status] == [403] * 3
        refusal = di.get(path)
        assert refusal.status == 403 and "role/missing" in refusal.field("Message")
        assert ada.get(path).body == data
    assert set(sessions) == {"nearside-ada", "nearside-bo", "nearside-cy"}
    assert (
        proxy.metric("key_sent_bytes_total", key="cy") == 4 * MiB > proxy.metric("key_upstream_bytes_total", key="cy")
    )


def test_a_store_that_cannot_check_an_identity_refuses_it(start):
    keys = {"own": {"access": "admin"}, "team": {"passthrough": True}}
    settings = {"upstreams.default.url": "memory://", "freshness.max_age": "1h"}
    for name, fields in keys.items():
        fields |= {"access_key_id": name, "secret_access_key": "secret"}
        settings |= {f"auth.keys.{name}.{field}": value for field, value in fields.items()}
    proxy = start(settings)
    own, team = (Client(proxy.port, name, "secret") for name in keys)
    assert own.put("/lake").status == own.put("/lake/a", b"rows").status == own.get("/lake/a").status == 200
    assert [team.get("/lake/a").status, team.head("/lake/a").status, team.get("/lake?list-type=2").status] == [403] * 3
    assert "passthrough" in team.get("/lake/a").field("Message")
