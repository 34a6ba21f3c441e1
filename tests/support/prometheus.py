"""A real Prometheus in the cluster, set up from the chart's objects as prometheus-operator would."""

import json
import re
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from support import chart
from support.cluster import SYSTEM, Cluster

NAME = "tuneguard-test-prometheus"
POD = "__meta_kubernetes_pod"
_RELABEL_FIELDS = {"action": "action", "regex": "regex", "sourceLabels": "source_labels", "targetLabel": "target_label"}


def _keep(label, regex):
    return {"action": "keep", "source_labels": [re.sub(r"\W", "_", label)], "regex": regex}


def scrape_config(monitor):
    """Refuses a field that it would not honour."""
    spec, metadata = monitor["spec"], monitor["metadata"]
    (endpoint,) = spec["podMetricsEndpoints"]
    expressions = spec["selector"].get("matchExpressions", [])
    assert spec.keys() <= {"namespaceSelector", "selector", "podMetricsEndpoints"}
    assert endpoint.keys() <= {"port", "interval", "metricRelabelings"}
    assert all(each["operator"] == "Exists" for each in expressions)
    everywhere = spec.get("namespaceSelector") == {"any": True}
    discovery = {"role": "pod"} | ({} if everywhere else {"namespaces": {"names": [metadata["namespace"]]}})
    copied = {"namespace": "__meta_kubernetes_namespace", "pod": f"{POD}_name", "container": f"{POD}_container_name"}
    return {
        "job_name": f"{metadata['namespace']}/{metadata['name']}",
        "scrape_interval": endpoint["interval"],
        "kubernetes_sd_configs": [discovery],
        "relabel_configs": [
            {"action": "drop", "source_labels": [f"{POD}_phase"], "regex": "Failed|Succeeded"},
            *(_keep(f"{POD}_label_{key}", value) for key, value in spec["selector"]["matchLabels"].items()),
            *(_keep(f"{POD}_labelpresent_{each['key']}", "true") for each in expressions),
            _keep(f"{POD}_container_port_name", endpoint["port"]),
            *({"source_labels": [source], "target_label": label} for label, source in copied.items()),
        ],
        "metric_relabel_configs": [
            {_RELABEL_FIELDS[key]: value for key, value in each.items()}
            for each in endpoint.get("metricRelabelings", [])
        ],
    }


def _manifests(image, node_folder):
    metadata = {"name": NAME, "labels": {"test": NAME}}
    rbac = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": metadata}
    container = {
        "name": "prometheus",
        "image": image,
        "command": ["/node/prometheus", "--config.file=/node/config.json", "--storage.tsdb.path=/tmp/data"],
        "volumeMounts": [{"name": "node", "mountPath": "/node"}],
    }
    pod = {
        "serviceAccountName": NAME,
        "containers": [container],
        "volumes": [{"name": "node", "hostPath": {"path": f"{node_folder}/prometheus"}}],
        "terminationGracePeriodSeconds": 0,
    }
    items = [
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata},
        rbac
        | {"kind": "ClusterRole", "rules": [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}]},
        rbac
        | {
            "kind": "ClusterRoleBinding",
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": NAME},
            "subjects": [{"kind": "ServiceAccount", "name": NAME, "namespace": SYSTEM}],
        },
        {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod},
    ]
    return {"apiVersion": "v1", "kind": "List", "items": items}


@dataclass
class Prometheus:
    cluster: Cluster
    started: float = 0
    _proxy: subprocess.Popen | None = None
    _url: str = ""

    def start(self, objects, image):
        """The rules are the chart's, but are evaluated every second."""
        folder = self.cluster.scratch / "prometheus"
        folder.mkdir()
        scrapes = [scrape_config(each) for (kind, _), each in objects.items() if kind == "PodMonitor"]
        groups = [group | {"interval": "1s"} for group in objects["PrometheusRule", "tuneguard"]["spec"]["groups"]]
        (folder / "config.json").write_text(json.dumps({"scrape_configs": scrapes, "rule_files": ["rules.json"]}))
        (folder / "rules.json").write_text(json.dumps({"groups": groups}))
        (folder / "prometheus").symlink_to(Path(chart.program("prometheus")).resolve())
        self.cluster.upload(folder, "prometheus")
        self.cluster.apply(_manifests(image, self.cluster.node_folder), namespace=SYSTEM)
        self.started = time.time()
        # One process for all queries, since a start of kubectl costs more than a query. It serves this pod alone.
        path = f"/api/v1/namespaces/{SYSTEM}/pods/{NAME}:9090/proxy"
        command = ["kubectl", "--kubeconfig", self.cluster.kubeconfig, "proxy", "--port=0", f"--accept-paths=^{path}/"]
        self._proxy = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self._url = f"http://{self._proxy.stdout.readline().split()[-1]}{path}"

    def stop(self):
        if self._proxy:
            self._proxy.kill()
            self._proxy.communicate()
        kinds = "pods,serviceaccounts,clusterroles,clusterrolebindings"
        self.cluster.kubectl("delete", kinds, "-l", f"test={NAME}", namespace=SYSTEM, check=False)

    def _read(self, path):
        with build_opener(ProxyHandler({})).open(f"{self._url}/{path}", timeout=60) as response:
            return response.read()

    def get(self, path, **parameters):
        return json.loads(self._read(f"api/v1/{path}?{urlencode(parameters)}"))["data"]

    def is_ready(self):
        try:
            return bool(self._read("-/ready"))
        except HTTPError:
            return False

    def now(self, query):
        return self.get("query", query=query)["result"]

    def history(self, query):
        """A point each second since the start."""
        return self.get("query_range", query=query, start=self.started, end=time.time(), step=1)["result"]
