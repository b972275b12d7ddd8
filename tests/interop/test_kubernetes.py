"""The manifests and the chart against a real API server that enforces the `restricted` Pod Security Standard."""

import contextlib
import json
import os
import tomllib

import pytest
import yaml
from rig.deploy import (
    CHART,
    ROOT,
    chart,
    chart_flags,
    config_file,
    kustomize,
    manifests,
    only,
    resident_bound,
    serving,
    size,
)
from rig.kube import Cluster
from rig.process import wait_until
from rig.steps import MiB, seed
from rig.store import ACCESS_KEY, SECRET_KEY

# What a t3.medium with a disk of 20 GiB, the default of an EKS node group, leaves for pods; rounded down.
DEFAULT_NODE = {"cpu": "1600m", "memory": "3000Mi", "ephemeral-storage": "16Gi", "pods": "12"}
EVERY_NODE = "everyNode.enabled=true"
VALUES = {
    "defaults": [],
    "monitored": ["serviceMonitor.enabled=true", "prometheusRule.enabled=true", "prometheusRule.labels.release=p"],
    "claims": ["nodes.storageClass=gp3", "sharedCache.enabled=true"],
    "local disk": ["nodes.volume=emptyDir", "nodes.replicas=5", "nodes.podLabels.team=ml", "nodes.nodeSelector.a=b"],
    "bare": ["nodes.diskGiB=0", "networkPolicy.enabled=false", "config.auth.keys=null", "config.auth.anonymous=read"],
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        cluster = Cluster(tmp_path_factory.mktemp("cluster"), cleanup)
        for kind in "ServiceMonitor", "PodMonitor", "PrometheusRule":
            cluster.define("monitoring.coreos.com", kind)
        yield cluster


@pytest.fixture
def empty_cluster(tmp_path):
    """One in which no other test's pods compete for the machines."""
    with contextlib.ExitStack() as cleanup:
        yield Cluster(tmp_path, cleanup)


def pods(rendered):
    """What the controllers would create. Only a pod is refused for its security settings."""
    found = []
    for each in rendered:
        if template := each.get("spec", {}).get("template"):
            claims = [claim["metadata"]["name"] for claim in each["spec"].get("volumeClaimTemplates", [])]
            volumes = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]
            spec = template["spec"] | {"volumes": template["spec"].get("volumes", []) + volumes}
            metadata = template["metadata"] | {"name": each["metadata"]["name"]}
            found.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    return found


def test_the_example_job_is_admitted(cluster):
    namespace, rendered = cluster.restricted_namespace(), kustomize(ROOT / "deploy/example-job")
    (pod,) = pods(rendered)
    cluster.apply(namespace, [*rendered, pod])
    assert pod["spec"]["initContainers"][0]["restartPolicy"] == "Always"

    pod["metadata"]["name"] = "lax"
    del pod["spec"]["initContainers"][0]["securityContext"]
    with pytest.raises(RuntimeError, match="violates PodSecurity"):
        cluster.apply(namespace, [pod])


def test_the_sidecar_fits_its_resources():
    rendered = kustomize(ROOT / "deploy/example-job")
    settings, pod = only(rendered, "ConfigMap")["data"], only(rendered, "Job")["spec"]["template"]["spec"]
    memory, disk = settings["NEARSIDE_CACHE__MEMORY"], settings["NEARSIDE_CACHE__DISK"]
    assert size(pod["initContainers"][0]["resources"]["limits"]["memory"]) >= resident_bound(memory, disk)
    assert size(pod["volumes"][0]["emptyDir"]["sizeLimit"]) > size(disk)


def test_the_sidecar_serves_with_its_settings(store, direct, path, tmp_path):
    data, settings = seed(direct, path, MiB), only(kustomize(ROOT / "deploy/example-job"), "ConfigMap")["data"]
    keys = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY, "AWS_REGION": "us-east-1"}
    with serving(tmp_path, settings | keys, "--endpoint", store.client.url) as proxy:
        assert proxy.client.but(access_key="any").get(path).body == data
        assert proxy.client.get(path).status == 403
        assert proxy.metric("cache_capacity_bytes", tier="memory") == 1024 * MiB


def test_a_first_try_is_scheduled_on_default_nodes_with_no_storage_class(tmp_path):
    def is_scheduled(namespace, count):
        return sum("nodeName" in pod["spec"] for pod in cluster.pods(namespace)) == count

    with contextlib.ExitStack() as cleanup:
        cluster = Cluster(tmp_path, cleanup)
        cluster.start_controllers()
        cluster.start_scheduler()
        cluster.add_node("first", DEFAULT_NODE)
        jobs, tier = cluster.restricted_namespace(), cluster.restricted_namespace()
        cluster.apply(jobs, kustomize(ROOT / "deploy/example-job"))
        wait_until(lambda: is_scheduled(jobs, 1), "the job has a node", 90)

        cluster.add_node("second", DEFAULT_NODE)
        cluster.add_node("third", DEFAULT_NODE)
        cluster.helm("install", "cache", CHART, "-n", tier, "-f", ROOT / "deploy/helm/small.yaml", *chart_flags())
        wait_until(lambda: is_scheduled(tier, 4), "two nodes and two routers have a node", 90)


def test_every_listener_that_a_probe_asks_takes_ipv6():
    server = tomllib.loads(config_file(chart(), "nearside.toml"))["server"]
    sidecar = only(kustomize(ROOT / "deploy/example-job"), "ConfigMap")["data"]
    assert [server["listen"], server["admin_listen"]] == ["[::]:9800", "[::]:9801"]
    assert sidecar["NEARSIDE_SERVER__ADMIN_LISTEN"] == "[::]:9801"


def test_the_component_joins_only_labelled_workloads(cluster, tmp_path):
    job = only(manifests((ROOT / "deploy/example-job/job.yaml").read_text()), "Job")
    spec = job["spec"]["template"]["spec"] | {"restartPolicy": "Always"}

    def workload(kind, name, labels):
        template = {"metadata": {"labels": {"app": name}}, "spec": spec}
        body = {"selector": {"matchLabels": {"app": name}}, "template": template}
        return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name, "labels": labels}, "spec": body}

    kinds = "Deployment", "StatefulSet", "DaemonSet"
    wanted = [workload(kind, kind.lower(), job["metadata"]["labels"]) for kind in kinds]
    (tmp_path / "work.yaml").write_text("\n---\n".join(map(json.dumps, [*wanted, workload("Deployment", "no", {})])))
    component = os.path.relpath(ROOT / "deploy/sidecar", tmp_path)
    head = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "nearside"}}
    patch = {"patch": json.dumps(head | {"data": {"NEARSIDE_CACHE__MEMORY": "1GiB"}})}
    kustomization = {"resources": ["work.yaml"], "components": [component], "patches": [patch]}
    (tmp_path / "kustomization.yaml").write_text(json.dumps(kustomization))
    rendered = kustomize(tmp_path)
    cluster.apply(cluster.restricted_namespace(), rendered + pods(rendered))
    joined = {pod["metadata"]["name"] for pod in pods(rendered) if "initContainers" in pod["spec"]}
    assert joined == {kind.lower() for kind in kinds}
    assert only(rendered, "ConfigMap")["data"]["NEARSIDE_CACHE__MEMORY"] == "1GiB"


def test_the_pod_monitor_finds_the_sidecar(cluster):
    rendered = kustomize(ROOT / "grafana")
    cluster.apply(cluster.restricted_namespace(), rendered)
    monitor, (pod,) = only(rendered, "PodMonitor")["spec"], pods(kustomize(ROOT / "deploy/example-job"))
    assert only(rendered, "PodMonitor")["metadata"]["labels"]["release"] == "kube-prometheus-stack"
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert monitor["podMetricsEndpoints"][0]["port"] == pod["spec"]["initContainers"][0]["ports"][0]["name"]


@pytest.mark.parametrize("values", VALUES)
def test_the_chart_installs_and_upgrades(cluster, values):
    namespace, flags = cluster.restricted_namespace(), chart_flags(*VALUES[values])
    cluster.helm("lint", "--strict", CHART, *flags)
    cluster.helm("install", "cache", CHART, "-n", namespace, *flags)
    cluster.helm("upgrade", "cache", CHART, "-n", namespace, *flags, "--set=nodes.replicas=4,nodes.memoryGiB=2")
    installed = manifests(cluster.helm("get", "manifest", "cache", "-n", namespace))
    assert len(pods(installed)) == 2
    cluster.apply(cluster.restricted_namespace(), installed + pods(installed), "--dry-run=server")


def test_a_tier_becomes_a_cache_on_every_node_and_each_machine_gets_one(empty_cluster):
    def machines():
        return sorted(pod["spec"].get("nodeName", "") for pod in cluster.pods(namespace))

    cluster = empty_cluster
    namespace, flags = cluster.namespace("privileged"), ("-f", ROOT / "deploy/helm/small.yaml", *chart_flags())
    cluster.helm("lint", "--strict", CHART, *chart_flags(EVERY_NODE))
    cluster.helm("install", "cache", CHART, "-n", namespace, *flags)
    cluster.helm("upgrade", "cache", CHART, "-n", namespace, *flags, f"--set={EVERY_NODE}")
    cluster.helm("upgrade", "cache", CHART, "-n", namespace, "--reuse-values", "--set=everyNode.maxUnavailable=2")
    service = json.loads(cluster.kubectl("get", "service/cache-nearside", "-n", namespace, "-o", "json"))["spec"]
    assert (service["internalTrafficPolicy"], service["selector"]["app.kubernetes.io/component"]) == ("Local", "node")
    for name in "first", "second":
        cluster.add_node(name, DEFAULT_NODE)
    cluster.start_controllers("daemonset")
    cluster.start_scheduler()
    wait_until(lambda: machines() == ["first", "second"], "each machine has a pod", 90)
    volumes = {each["name"]: each for each in cluster.pods(namespace)[0]["spec"]["volumes"]}
    assert volumes["cache"]["hostPath"]["path"] == f"/var/cache/nearside/{namespace}/cache-nearside"


def test_without_the_hosts_disk_a_cache_on_every_node_is_a_restricted_pod(cluster):
    namespace, rendered = cluster.restricted_namespace(), chart(EVERY_NODE, "nodes.volume=emptyDir")
    cluster.apply(namespace, rendered + pods(rendered), "--dry-run=server")
    with pytest.raises(RuntimeError, match="violates PodSecurity"):
        cluster.apply(namespace, pods(chart(EVERY_NODE)), "--dry-run=server")


def test_values_from_before_the_shared_cache_need_no_new_secret():
    rendered = chart("everyNode=null", "sharedCache=null", "config.prefetch.enabled=false")
    settings = tomllib.loads(config_file(rendered, "nearside.toml"))
    assert "shared_cache" not in settings and list(settings["auth"]["keys"]) == ["clients"]
    assert rendered == chart()


@pytest.mark.parametrize("shape", [[], [EVERY_NODE]], ids=["tier", "every node"])
def test_every_selector_of_the_chart_finds_its_pods(shape):
    rendered = chart(*VALUES["monitored"], *shape)
    for each in rendered:
        if selector := each.get("spec", {}).get("selector") or each.get("spec", {}).get("podSelector"):
            wanted = selector.get("matchLabels", selector).items()
            assert sum(wanted <= pod["metadata"]["labels"].items() for pod in pods(rendered)) == 1, each["kind"]
    assert only(rendered, "PrometheusRule")["spec"] == yaml.safe_load((ROOT / "grafana/alerts.yml").read_text())


@pytest.mark.parametrize(
    ("values", "volume", "disk"),
    [
        ([], "emptyDir", "8GiB"),
        (["nodes.diskGiB=50"], "emptyDir", "50GiB"),
        (["nodes.volume=emptyDir"], "emptyDir", "200GiB"),
        (["nodes.volume=claim"], "claim", "200GiB"),
        (["nodes.storageClass=gp3", "nodes.diskGiB=2000"], "claim", "2000GiB"),
    ],
)
def test_a_node_fits_its_resources(values, volume, disk):
    rendered = chart(*values)
    cache, nodes = tomllib.loads(config_file(rendered, "nearside.toml"))["cache"], only(rendered, "StatefulSet")["spec"]
    pod = nodes["template"]["spec"]
    assert cache["disk"] == disk
    assert size(pod["containers"][0]["resources"]["limits"]["memory"]) >= resident_bound(cache["memory"], disk)
    if volume == "claim":
        assert size(nodes["volumeClaimTemplates"][0]["spec"]["resources"]["requests"]["storage"]) > size(disk)
    else:
        assert "volumeClaimTemplates" not in nodes and size(pod["volumes"][-1]["emptyDir"]["sizeLimit"]) > size(disk)


def test_each_node_has_a_trace_of_its_own():
    pod = only(chart("nodes.trace=s3://jobs/$tier"), "StatefulSet")["spec"]["template"]["spec"]
    name, trace = pod["containers"][0]["env"]
    assert name == {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    assert trace == {"name": "NEARSIDE_PREFETCH__TRACE", "value": "s3://jobs/$$tier.$(POD_NAME)"}

    pod = only(chart("nodes.trace=s3://jobs/all", EVERY_NODE), "DaemonSet")["spec"]["template"]["spec"]
    name, trace = pod["containers"][0]["env"]
    assert name == {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    assert trace["value"] == "s3://jobs/all.$(NODE_NAME)"


def test_a_release_keeps_its_claims_through_an_upgrade(cluster):
    namespace = cluster.restricted_namespace()
    cluster.helm("install", "cache", CHART, "-n", namespace, *chart_flags("nodes.volume=claim"))
    cluster.helm("upgrade", "cache", CHART, "-n", namespace, "--reset-values", *chart_flags())
    nodes = only(manifests(cluster.helm("get", "manifest", "cache", "-n", namespace)), "StatefulSet")["spec"]
    assert nodes["volumeClaimTemplates"][0]["spec"]["resources"]["requests"]["storage"] == "221Gi"


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ("image.repository=", "image.repository"),
        ("nodes.replica=3", "replica"),
        ("nodes.memoryGiB=8Gi", "memoryGiB"),
        ("config.cache.memory=1GiB", "cache"),
        ("config.auth.keys.clients.access=all", "access"),
        ("config.auth.keys.clients.secret_access_key=plain", "secret_access_key"),
        (f"{EVERY_NODE},nodes.storageClass=gp3", "everyNode.hostPath"),
        ("everyNode.hostPath=nvme", "hostPath"),
        (f"{EVERY_NODE},config.auth.keys.shared.access_key_id=a,config.auth.keys.shared.access=write", "keys.shared"),
    ],
)
def test_a_bad_value_is_named(value, named):
    with pytest.raises(RuntimeError, match=named):
        chart(value)
