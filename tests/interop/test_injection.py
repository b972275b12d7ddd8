"""The injection chart's admission policies, on a real API server with its controllers."""

import contextlib
import json
import sys
import tomllib

import pytest
import yaml
from rig.deploy import ROOT, chart_flags, kustomize, only, resident_bound, serving, size, tool
from rig.kube import Cluster
from rig.process import wait_until
from rig.steps import MiB, seed
from rig.store import ACCESS_KEY, SECRET_KEY

CHART = ROOT / "deploy/helm/injection"
LABEL = {"nearside/sidecar": "true"}
POINTED = {"AWS_ALLOW_HTTP": "true", "AWS_ENDPOINT_URL_S3": "http://127.0.0.1:9800/"}
SHARED_CACHE = "http://nearside.cache.svc:9810"
WRITES = """
import contextlib, json, sys, polars
for key, options in json.loads(sys.argv[2]).items():
    with contextlib.suppress(OSError):
        polars.DataFrame({"a": [1]}).write_parquet(f"s3://{sys.argv[1]}/{key}", storage_options=options)
"""


def container(name="work", env=None, **more):
    security = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    variables = {"env": [{"name": name, "value": value} for name, value in env.items()]} if env else {}
    return {"name": name, "image": "work", "securityContext": security, **variables, **more}


def template(labels=LABEL, annotations=None, **spec):
    security = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    metadata = {"labels": labels, "annotations": annotations or {}}
    return {"metadata": metadata, "spec": {"containers": [container()], "securityContext": security, **spec}}


def admit(cluster, namespace, pod):
    """The pod as the API server would store it."""
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": pod["metadata"] | {"name": "p"}, "spec": pod["spec"]}
    flags = "--dry-run=server", "--warnings-as-errors", "-o", "json"
    return json.loads(cluster.kubectl("create", "-n", namespace, *flags, "-f-", stdin=json.dumps(pod)))


def sidecar_of(pod):
    return next((each for each in pod["spec"].get("initContainers", []) if each["name"] == "nearside"), None)


def variables(container):
    return {each["name"]: each["value"] for each in container.get("env", []) if "value" in each}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    def is_in_force():
        with contextlib.suppress(RuntimeError):
            return sidecar_of(admit(cluster, "default", template())) and is_refused(template(hostNetwork=True))

    def is_refused(pod):
        with contextlib.suppress(RuntimeError):
            return not admit(cluster, "default", pod)
        return True

    with contextlib.ExitStack() as cleanup:
        cluster = Cluster(tmp_path_factory.mktemp("cluster"), cleanup)
        cluster.start_controllers()
        cluster.helm("install", "nearside-injection", CHART, *chart_flags())
        wait_until(is_in_force, "the policies are in force", 60)
        yield cluster


@pytest.fixture(scope="module")
def namespace(cluster):
    return cluster.restricted_namespace()


def test_labelled_pods_jobs_and_deployments_get_the_sidecar(cluster):
    def workload(api, kind, spec):
        return {"apiVersion": api, "kind": kind, "metadata": {"name": kind.lower()}, "spec": spec}

    namespace = cluster.restricted_namespace()
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod", "labels": LABEL}, "spec": template()["spec"]}
    job = workload("batch/v1", "Job", {"template": template(restartPolicy="Never")})
    app = {"app": "web"}
    deployment = workload(
        "apps/v1", "Deployment", {"selector": {"matchLabels": app}, "template": template(LABEL | app)}
    )
    cluster.apply(namespace, [pod, job, deployment])
    wait_until(lambda: len(cluster.pods(namespace)) == 3, "the controllers have made their pods", 90)
    for pod in cluster.pods(namespace):
        assert sidecar_of(pod)["restartPolicy"] == "Always"
        assert variables(pod["spec"]["containers"][0]) == POINTED


def test_an_unlabelled_pod_is_unchanged(cluster, namespace):
    pod = admit(cluster, namespace, template({}))
    assert not pod["spec"].keys() & {"initContainers", "volumes"} and "env" not in pod["spec"]["containers"][0]


def test_a_labelled_namespace_covers_all_pods_that_do_not_opt_out(cluster):
    namespace = cluster.restricted_namespace()
    cluster.kubectl("label", "namespace", namespace, "nearside/sidecar=true")
    wait_until(lambda: sidecar_of(admit(cluster, namespace, template({}))), "the label is seen")
    assert admit(cluster, namespace, template({}))["metadata"]["labels"] == LABEL  # for the PodMonitor
    assert len(admit(cluster, namespace, template())["spec"]["initContainers"]) == 1
    assert not sidecar_of(admit(cluster, namespace, template({"nearside/sidecar": "false"})))


def test_a_second_admission_changes_nothing(cluster, namespace):
    once = admit(cluster, namespace, template())
    assert admit(cluster, namespace, {"metadata": {"labels": LABEL}, "spec": once["spec"]})["spec"] == once["spec"]


def test_the_sidecar_is_the_components(cluster, namespace):
    rendered = kustomize(ROOT / "deploy/example-job")
    patched = admit(cluster, namespace, only(rendered, "Job")["spec"]["template"])
    injected = admit(cluster, namespace, template())
    assert injected["spec"]["volumes"] == patched["spec"]["volumes"]
    theirs, ours = sidecar_of(patched), sidecar_of(injected)
    assert {key for key in theirs | ours if theirs.get(key) != ours.get(key)} == {"env", "envFrom"}
    assert variables(ours).keys() == only(rendered, "ConfigMap")["data"].keys()


def test_a_containers_own_endpoint_is_left_alone(cluster, namespace):
    hidden = [{"configMapRef": {"name": "settings"}}]
    containers = [
        container("global", {"AWS_ENDPOINT_URL": "http://minio"}),
        container("s3", {"AWS_ENDPOINT_URL_S3": "http://minio"}),
        container("hidden", envFrom=hidden),
        container("plain", {"MODE": "fast"}),
    ]
    pod = admit(cluster, namespace, template(containers=containers, initContainers=[container("setup")]))
    assert [variables(each) for each in pod["spec"]["containers"]] == [
        *map(variables, containers[:3]),
        {"MODE": "fast"} | POINTED,
    ]
    sidecar, setup = pod["spec"]["initContainers"]
    assert sidecar["name"] == "nearside" and variables(setup) == POINTED

    pod = admit(cluster, namespace, template(annotations={"nearside/containers": "s3, hidden"}, containers=containers))
    assert [each["name"] for each in pod["spec"]["containers"] if variables(each) == POINTED] == ["hidden"]
    assert variables(pod["spec"]["containers"][3]) == {"MODE": "fast"}


def test_annotations_set_the_sizes_and_the_trace(cluster, namespace, store, direct, path, tmp_path):
    trace = str(tmp_path / "etl.trace")
    annotations = {"nearside/memory": "300Mi", "nearside/disk": "20GiB", "nearside/trace": trace}
    pod = admit(cluster, namespace, template(annotations=annotations))
    sidecar = sidecar_of(pod)
    assert size(sidecar["resources"]["limits"]["memory"]) >= resident_bound("300Mi", "20Gi")
    assert size(pod["spec"]["volumes"][0]["emptyDir"]["sizeLimit"]) > size("20Gi")
    assert variables(sidecar)["NEARSIDE_PREFETCH__TRACE"] == trace

    data = seed(direct, path, MiB)
    keys = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY, "AWS_REGION": "us-east-1"}
    with serving(tmp_path / "proxy", variables(sidecar) | keys, "--endpoint", store.client.url) as proxy:
        assert proxy.client.but(access_key="any").get(path).body == data
        capacities = [proxy.metric("cache_capacity_bytes", tier=tier) for tier in ("memory", "disk")]
    assert capacities == [size("300Mi"), size("20Gi")]


@pytest.mark.parametrize("identity", ["fixed", "web identity"])
def test_a_write_that_names_a_second_store_never_lands_in_the_first(
    cluster, namespace, store, direct, start, bucket, login, identity, tmp_path
):
    second = start({"upstreams.default.url": "memory://"}).client
    assert second.put(f"/{bucket}").status == 200
    pod, pods_own = admit(cluster, namespace, template()), login(identity)
    named = {"aws_endpoint_url": second.url, "aws_access_key_id": "second", "aws_secret_access_key": "its-secret"}
    cases = {
        "first": {},
        "keys": named,
        "unsigned": {"aws_endpoint_url": second.url, "aws_skip_signature": "true"},
        f"{bucket}/hosted": {"aws_virtual_hosted_style_request": "true"},
        "second": named | {"aws_endpoint_url_s3": second.url},
    }
    with serving(tmp_path / "proxy", variables(sidecar_of(pod)) | pods_own, "--endpoint", store.client.url) as proxy:
        injected = variables(pod["spec"]["containers"][0])
        env = {name: value.replace("9800", str(proxy.port)) for name, value in injected.items()}
        tool(sys.executable, "-c", WRITES, bucket, json.dumps(cases), env=env | pods_own)
    assert direct.get(f"/{bucket}?list-type=2").fields("Key") == ["first"]
    assert second.get(f"/{bucket}?list-type=2").fields("Key") == ["second"]


def test_annotations_accept_other_keys_and_keep_a_pod_guaranteed(cluster, namespace):
    work = container(resources={"limits": {"cpu": "2", "memory": "1Gi"}})
    annotations = {"nearside/cpu-limit": "1", "nearside/other-keys": "accept"}
    pod = admit(cluster, namespace, template(annotations=annotations, containers=[work]))
    assert pod["status"]["qosClass"] == "Guaranteed"
    assert variables(sidecar_of(pod))["NEARSIDE_AUTH__OTHER_KEYS"] == "accept"
    for name in annotations:
        with pytest.raises(RuntimeError, match=f"{name} takes"):
            admit(cluster, namespace, template(annotations={name: "lots"}))


def test_one_annotation_names_the_shared_cache(cluster, namespace):
    def sidecar(url):
        return sidecar_of(admit(cluster, namespace, template(annotations={"nearside/shared-cache": url})))

    sharing = sidecar(SHARED_CACHE)
    assert variables(sharing) == variables(sidecar("")) | {"NEARSIDE_SHARED_CACHE__URL": SHARED_CACHE}
    key = {"prefix": "NEARSIDE_SHARED_CACHE__", "secretRef": {"name": "nearside-shared", "optional": True}}
    assert sharing["envFrom"] == [*sidecar("")["envFrom"], key]
    with pytest.raises(RuntimeError, match="nearside/shared-cache takes a URL"):
        sidecar("true")


def test_one_value_names_the_shared_cache_of_all_pods_that_do_not_opt_out(cluster, namespace):
    def url(annotations=None):
        pod = admit(cluster, namespace, template(annotations=annotations))
        return variables(sidecar_of(pod)).get("NEARSIDE_SHARED_CACHE__URL")

    cluster.helm("upgrade", "nearside-injection", CHART, *chart_flags(f"sharedCache={SHARED_CACHE}"))
    try:
        wait_until(lambda: url() == SHARED_CACHE, "the value is in force", 60)
        assert url({"nearside/shared-cache": ""}) is None
    finally:
        cluster.helm("rollback", "nearside-injection")
        wait_until(lambda: url() is None, "the other tests have their policy back", 60)


def test_a_disk_of_zero_leaves_the_tier_out(cluster, namespace):
    sidecar = sidecar_of(admit(cluster, namespace, template(annotations={"nearside/disk": "0"})))
    assert not any("DISK" in name for name in variables(sidecar))


@pytest.mark.parametrize(("name", "value"), [("memory", "lots"), ("memory", "0"), ("disk", "-1Gi"), ("disk", "1.5Gi")])
def test_a_bad_size_is_named(cluster, namespace, name, value):
    with pytest.raises(RuntimeError, match=f"nearside/{name} takes a whole number"):
        admit(cluster, namespace, template(annotations={f"nearside/{name}": value}))


def test_a_pod_on_the_hosts_network_is_refused(cluster):
    with pytest.raises(RuntimeError, match="its loopback is the node's"):
        admit(cluster, "default", template(hostNetwork=True))
    assert admit(cluster, "default", template({}, hostNetwork=True))["spec"]["hostNetwork"]


def test_the_chart_names_this_version():
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
