"""A real Kubernetes control plane. It admits, makes and schedules pods; with no kubelet, nothing runs."""

from __future__ import annotations

import contextlib
import json
import uuid
from collections.abc import Mapping
from pathlib import Path

from .deploy import Manifest, tool
from .process import Process, free_port, listening, wait_until


class Cluster:
    def __init__(self, home: Path, cleanup: contextlib.ExitStack) -> None:
        self._home, self._cleanup = home, cleanup
        self.env = {"HOME": str(home), "KUBECONFIG": str(home / "kubeconfig")}
        etcd_port, port, token = free_port(), free_port(), uuid.uuid4().hex
        clients, peers = f"http://127.0.0.1:{etcd_port}", f"http://127.0.0.1:{free_port()}"
        etcd_flags = {
            "data-dir": home / "etcd",
            "listen-client-urls": clients,
            "advertise-client-urls": clients,
            "listen-peer-urls": peers,
            "initial-advertise-peer-urls": peers,
            "initial-cluster": f"default={peers}",
        }
        etcd = Process(["etcd", *(f"--{name}={value}" for name, value in etcd_flags.items())], home / "etcd.log")
        cleanup.callback(etcd.kill)
        etcd.wait_for(lambda: listening(etcd_port), "etcd")

        (home / "tokens").write_text(f"{token},admin,1,system:masters\n")
        tool("openssl", "genrsa", "-out", home / "signing.key", "2048")
        flags = {
            "etcd-servers": clients,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": port,
            "cert-dir": home,
            "token-auth-file": home / "tokens",
            "authorization-mode": "RBAC",
            "service-account-issuer": "https://127.0.0.1",
            "service-account-key-file": home / "signing.key",
            "service-account-signing-key-file": home / "signing.key",
            "service-cluster-ip-range": "10.96.0.0/24",
            "disable-admission-plugins": "ServiceAccount,TaintNodesByCondition",
            "feature-gates": "MutatingAdmissionPolicy=true",
            "runtime-config": "admissionregistration.k8s.io/v1beta1=true",
        }
        server = Process(["kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())], home / "api.log")
        cleanup.callback(server.kill)
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(home / "apiserver.crt")}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (home / "kubeconfig").write_text(json.dumps({"apiVersion": "v1", "kind": "Config"} | config))
        (home / "kubeconfig").chmod(0o600)
        server.wait_for(lambda: listening(port), "kube-apiserver")
        server.wait_for(self._ready, "ready kube-apiserver")

    def start_controllers(self, names: str = "job,deployment,replicaset,statefulset") -> None:
        """Those that turn workloads into pods."""
        self._start("kube-controller-manager", f"--controllers={names}")

    def start_scheduler(self) -> None:
        self._start("kube-scheduler")

    def _start(self, program: str, *flags: str) -> None:
        common = f"--kubeconfig={self.env['KUBECONFIG']}", "--secure-port=0", "--leader-elect=false"
        process = Process([program, *common, *flags], self._home / f"{program}.log")
        self._cleanup.callback(process.kill)

    def kubectl(self, *args: str | Path, stdin: str = "") -> str:
        return tool("kubectl", *args, stdin=stdin, env=self.env)

    def helm(self, *args: str | Path) -> str:
        return tool("helm", *args, env=self.env)

    def apply(self, namespace: str, rendered: list[Manifest], *flags: str) -> None:
        items = json.dumps({"apiVersion": "v1", "kind": "List", "items": rendered})
        self.kubectl("apply", "-n", namespace, "--validate=strict", "--warnings-as-errors", *flags, "-f-", stdin=items)

    def pods(self, namespace: str) -> list[Manifest]:
        return list(json.loads(self.kubectl("get", "pods", "-n", namespace, "-o", "json"))["items"])

    def add_node(self, name: str, allocatable: Mapping[str, str]) -> None:
        status = {"capacity": allocatable, "allocatable": allocatable}
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
        node = {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}
        self.kubectl("create", "-f-", stdin=json.dumps(node))

    def restricted_namespace(self) -> str:
        return self.namespace("restricted")

    def namespace(self, standard: str) -> str:
        """A new namespace that enforces this Pod Security Standard."""
        name = f"n-{uuid.uuid4().hex[:8]}"
        labels = {f"pod-security.kubernetes.io/{mode}": standard for mode in ("enforce", "warn")}
        self.apply("default", [{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}])
        return name

    def define(self, group: str, kind: str) -> None:
        """A stand-in for an operator's definition: it takes any spec."""
        plural = f"{kind.lower()}s"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        }
        head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        self.apply("default", [head | {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}])
        # `kubectl wait` fails if it meets a definition that has no conditions yet.
        wait_until(lambda: self._is_established(f"crd/{plural}.{group}"), f"{kind} is defined", 60)

    def _is_established(self, definition: str) -> bool:
        conditions = json.loads(self.kubectl("get", definition, "-o", "json")).get("status", {}).get("conditions")
        return any((each["type"], each["status"]) == ("Established", "True") for each in conditions or [])

    def _ready(self) -> bool:
        with contextlib.suppress(RuntimeError):
            return self.kubectl("get", "--raw", "/readyz") == "ok"
        return False
