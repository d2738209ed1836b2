"""The dashboard and the alerts, on a real Prometheus that scrapes the installed operator and a run.

There is no Prometheus operator here, so the test turns the chart's PodMonitors into scrape configurations itself.
"""

import contextlib
import json
import re
import string
import subprocess

import pytest
import yaml

from tests.cluster.lab import refused, tiny
from tests.testbed import tools
from tests.testbed.cluster import CHART, SYSTEM
from tests.testbed.commands import run, wait_until

pytestmark = pytest.mark.cluster

# In the node's own network, where no other program has this port.
ADDRESS = "127.0.0.1:19090"
GRAFANAS_OWN = {"__range": "600s", "__range_s": "600", "__rate_interval": "60s"}


class Prometheus:
    def __init__(self, network, log):
        self._promtool, self._log = (*network, tools.prometheus() / "promtool"), log

    def query(self, expression, check=True):
        """Returns the labels and the value of each series that has a number."""
        done = run(*self._promtool, "query", "instant", "--format=json", f"http://{ADDRESS}", expression, check=check)
        found = [] if done.returncode else json.loads(done.stdout)
        return [(item["metric"], float(item["value"][1])) for item in found if item["value"][1] != "NaN"]

    def wait_for(self, expression):
        return wait_until(lambda: self.query(expression), f"data from {expression}", 20, explain=self._explain)

    def wait_until_scraping(self):
        wait_until(lambda: self.query("up", check=False), "Prometheus to scrape", 60, explain=self._log.read_text)

    def _explain(self):
        return f"Its targets: {self.query('up')}\n{self._log.read_text()[-2000:]}"


@contextlib.contextmanager
def started_prometheus(network, folder, scrape_configs, rules):
    """`network` is the words that put a command into the network of the targets."""
    configuration = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
        "scrape_configs": scrape_configs,
        "rule_files": ["rules.yaml"],
    }
    (folder / "prometheus.yml").write_text(yaml.safe_dump(configuration))
    (folder / "rules.yaml").write_text(yaml.safe_dump(rules))
    # Debian's build would otherwise use /etc and /var.
    paths = ("--config.file=prometheus.yml", "--storage.tsdb.path=data")
    command = [*network, tools.prometheus() / "prometheus", *paths, f"--web.listen-address={ADDRESS}"]
    log = folder / "prometheus.log"
    with log.open("w") as output, subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as process:
        try:
            prometheus = Prometheus(network, log)
            prometheus.wait_until_scraping()
            yield prometheus
        finally:
            process.kill()


def render_monitoring(cluster):
    """Returns the chart's PodMonitors, its rules and its dashboard."""
    settings = "image.registry=registry.invalid,podMonitor.enabled=true,prometheusRule.enabled=true"
    text = cluster.helm("template", "mpstrain", CHART, "-n", SYSTEM, f"--set={settings}").stdout
    objects = list(filter(None, yaml.safe_load_all(text)))
    (rules,) = (item["spec"] for item in objects if item["kind"] == "PrometheusRule")
    dashboard = json.loads((CHART / "files/dashboard.json").read_text())
    return [item for item in objects if item["kind"] == "PodMonitor"], rules, dashboard


def scrape_config(cluster, monitor):
    """Returns what the Prometheus operator would make of a PodMonitor, for the pods that run now."""
    metadata, spec = monitor["metadata"], monitor["spec"]
    (endpoint,) = spec["podMetricsEndpoints"]
    terms = [f"{name}={value}" for name, value in spec["selector"].get("matchLabels", {}).items()]
    terms += [term["key"] for term in spec["selector"].get("matchExpressions", []) if term["operator"] == "Exists"]
    scope = "--all-namespaces" if spec.get("namespaceSelector") == {"any": True} else f"-n{metadata['namespace']}"
    pods = cluster.items("pods", scope, "-l", ",".join(terms), "--field-selector=status.phase=Running")
    return {
        "job_name": f"{metadata['namespace']}/{metadata['name']}",
        "honor_labels": endpoint.get("honorLabels", False),
        "relabel_configs": [
            {"action": step["action"], "source_labels": step["sourceLabels"], "target_label": step["targetLabel"]}
            for step in endpoint.get("relabelings", [])
        ],
        "metric_relabel_configs": [
            {"action": step["action"], "source_labels": step["sourceLabels"], "regex": step["regex"]}
            for step in endpoint.get("metricRelabelings", [])
        ],
        "static_configs": [
            {
                "targets": [f"{pod['status']['podIP']}:{port['containerPort']}"],
                "labels": target_labels(pod, container, spec.get("podTargetLabels", [])),
            }
            for pod in pods
            for container in pod["spec"]["containers"]
            for port in container.get("ports", [])
            if port["name"] == endpoint["port"]
        ],
    }


def target_labels(pod, container, copied):
    metadata = pod["metadata"]
    own = {"namespace": metadata["namespace"], "pod": metadata["name"], "container": container["name"]}
    own["__meta_kubernetes_pod_uid"] = metadata["uid"]
    return own | {re.sub(r"\W", "_", name): metadata["labels"][name] for name in copied}


def check_dashboard(prometheus, dashboard, chosen):
    """Each variable must offer its chosen value, and each query must then give data with the labels of its legend."""

    def ask(expression):
        return prometheus.wait_for(string.Template(expression).substitute(GRAFANAS_OWN | chosen))

    variables = [variable for variable in dashboard["templating"]["list"] if variable["type"] == "query"]
    assert {variable["name"] for variable in variables} == chosen.keys()
    for variable in variables:
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        assert chosen[variable["name"]] in {labels.get(label) for labels, _ in ask(selector)}
    for panel in (panel for panel in dashboard["panels"] if panel["type"] != "row"):
        for target in panel["targets"]:
            in_legend = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
            assert all(in_legend <= labels.keys() for labels, _ in ask(target["expr"])), panel["title"]


def test_a_scraped_run_fills_every_panel_and_its_gpu_time_agrees_with_its_status(lab, tmp_path):
    def stored_gpu_seconds():
        return lab.get("cmt", "watched")["status"]["usage"]["gpuSeconds"]

    cluster, here = lab.cluster, f'namespace="{lab.namespace}"'
    lab.apply(tiny("watched", device="cuda", iterations=10**6), refused("mistyped"))
    monitors, rules, dashboard = render_monitoring(cluster)
    reason = lab.until("mistyped", phase="Failed")["status"]["reason"]
    lab.until("watched", lambda status: "meanReturn" in status.get("progress", {}), phase="Running")

    scrape_configs = [scrape_config(cluster, monitor) for monitor in monitors]
    with started_prometheus(cluster.inside("--net"), tmp_path, scrape_configs, rules) as prometheus:
        check_dashboard(prometheus, dashboard, {"namespace": lab.namespace, "run": "watched"})

        alerts = [(labels["alertname"], labels.get("reason")) for labels, _ in prometheus.wait_for(f"ALERTS{{{here}}}")]
        assert alerts == [("MpstrainRunsFailing", reason)]
        prometheus.wait_for('absent(ALERTS{alertname="MpstrainOperatorDown"})')

        # The run goes on, so the counter is held between two readings of the status.
        before = stored_gpu_seconds()
        ((_, counted),) = prometheus.wait_for(f"mpstrain_operator_gpu_seconds_total{{{here}}} >= {before}")
        assert 0 < before <= counted <= stored_gpu_seconds()
