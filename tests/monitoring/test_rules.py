"""The chart's alerts, as the real Helm renders them and the real promtool evaluates them."""

import json
import re

import pytest
import yaml

from tests.testbed import tools
from tests.testbed.cache import REPOSITORY
from tests.testbed.cluster import CHART
from tests.testbed.commands import Unavailable, run

pytestmark = pytest.mark.slow

JOB = "system/mpstrain"
RUN = {"namespace": "lab", "run": "walk"}
LONG_AGO = -86400


def render(*settings, major=4):
    words = (f"--set={setting}" for setting in ("image.registry=registry.invalid", *settings))
    text = run(tools.helm(major), "template", "mpstrain", CHART, "--namespace=system", *words).stdout
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(text) if item}


def rules_in(objects):
    (group,) = objects["PrometheusRule", "mpstrain"]["spec"]["groups"]
    return {rule["alert"]: rule for rule in group["rules"]}


def series(name, values, **labels):
    """One of the operator's series, with a value for each minute: `1x9` is ten ones, and `_x9` is nine gaps."""
    pairs = ", ".join(f'{key}="{value}"' for key, value in ({"job": JOB, "pod": "first"} | labels).items())
    return {"series": f"mpstrain_operator_{name}{{{pairs}}}", "values": values}


def info(values, phase, reason="Unschedulable", mps="no_evidence", **labels):
    return series("run_info", values, phase=phase, reason=reason, mps=mps, **RUN, **labels)


def held_since(minute, values="{}x200"):
    return series("run_gpu_held_since_timestamp_seconds", values.format(60 * minute), **RUN)


def last_progress(values):
    return series("run_last_progress_timestamp_seconds", values, **RUN)


def counter(name, totals, created, reason, **labels):
    labels |= {"namespace": "lab", "reason": reason}
    return [series(f"{name}_total", totals, **labels), series(f"{name}_created", created, **labels)]


class Promtool:
    def __init__(self, folder, *settings):
        try:
            self._program = tools.prometheus() / "promtool"
        except Unavailable as reason:
            pytest.skip(f"there is no promtool: {reason}")
        objects = render("prometheusRule.enabled=true", *settings)
        self.rules, self._folder = rules_in(objects), folder
        (folder / "rules.yaml").write_text(yaml.safe_dump(objects["PrometheusRule", "mpstrain"]["spec"]))

    def __call__(self, *words):
        return run(self._program, *words, cwd=self._folder).stdout

    def expect(self, alert, inputs, *, quiet_at=(), firing_at=(), labels=None, saying=None):
        """Raises unless the alert is quiet at those minutes, and fires once at these."""
        firing = {
            "exp_labels": {"severity": "warning"} | (labels or {}),
            "exp_annotations": self.rules[alert]["annotations"] | {"description": saying},
        }
        moments = [
            {"alertname": alert, "eval_time": f"{minute}m", "exp_alerts": [firing] if minute in firing_at else []}
            for minute in (*quiet_at, *firing_at)
        ]
        test = {"interval": "1m", "input_series": inputs, "alert_rule_test": moments}
        (self._folder / "test.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": [test]}))
        self("test", "rules", "test.yaml")


@pytest.fixture(scope="module")
def promtool(tmp_path_factory):
    return Promtool(tmp_path_factory.mktemp("rules"), "podMonitor.enabled=true")


def test_promtool_accepts_the_five_rules(promtool):
    assert "SUCCESS: 5 rules found" in promtool("check", "rules", "rules.yaml")


def test_a_run_is_stuck_after_30_minutes_of_pending_however_its_reason_changes(promtool):
    inputs = [info("1x19 stale", "Pending"), info("_x20 1x19 stale", "Pending", reason="ImageUnavailable")]
    saying = "Run lab/walk has been Pending for 30 minutes."
    promtool.expect("MpstrainRunStuck", inputs, quiet_at=[29, 41], firing_at=[31], labels=RUN, saying=saying)


@pytest.mark.parametrize("phase", ["Queued", "Suspended", "Running"])
def test_a_run_in_another_phase_is_not_stuck(promtool, phase):
    promtool.expect("MpstrainRunStuck", [info("1x90", phase)], quiet_at=[90])


@pytest.mark.parametrize(
    ("alert", "name", "reason", "labels", "saying"),
    [
        pytest.param(
            "MpstrainRunsFailing",
            "failed_runs",
            "OOMKilled",
            {"namespace": "lab", "reason": "OOMKilled"},
            "A run in lab has failed as OOMKilled in the last hour.",
            id="failing",
        ),
        pytest.param(
            "MpstrainMpsLost",
            "failed_attempts",
            "MpsLost",
            {"namespace": "lab"},
            "A trainer in lab has lost its MPS daemon or server in the last hour.",
            id="mps-lost",
        ),
    ],
)
@pytest.mark.parametrize(
    ("pods", "quiet_at", "firing_at"),
    [
        pytest.param([("_x10 1x90", "_x10 600x90")], [9, 71], [10, 69], id="the first failure"),
        pytest.param([("1x9 2x90", f"{LONG_AGO}x100")], [9, 71], [10, 68], id="a later failure"),
        pytest.param([("_x10 1x4 stale", "_x10 600x4 stale")], [71], [69], id="a failure just before a restart"),
        pytest.param(
            [("1x9 _x10 1x90", f"{LONG_AGO}x9 _x10 1200x90")], [19, 81], [20], id="the same count after a restart"
        ),
        pytest.param(
            [("3x9 stale", f"{LONG_AGO}x9 stale"), ("_x20 1x90", "_x20 1200x90")], [15, 81], [20], id="a new pod"
        ),
        pytest.param([("3x9 stale", f"{LONG_AGO}x9 stale")], [10, 30, 70], [], id="a restart alone"),
        pytest.param([("_x10 3x90", f"_x10 {LONG_AGO}x90")], [10, 30], [], id="a new Prometheus"),
        pytest.param([("3x9 _x20 3x90", f"{LONG_AGO}x9 _x20 {LONG_AGO}x90")], [30, 85], [], id="a gap in the scrapes"),
    ],
)
def test_a_failure_alerts_for_an_hour_and_an_old_one_never_again(
    promtool, alert, name, reason, labels, saying, pods, quiet_at, firing_at
):
    inputs = [found for pod, values in enumerate(pods) for found in counter(name, *values, reason, pod=pod)]
    promtool.expect(alert, inputs, quiet_at=quiet_at, firing_at=firing_at, labels=labels, saying=saying)


def test_a_pod_that_is_retried_is_not_a_failed_run(promtool):
    promtool.expect("MpstrainRunsFailing", counter("failed_attempts", "1+1x9", "0x9", "OOMKilled"), quiet_at=[9])


def test_a_run_that_did_not_ask_for_mps_raises_no_mps_alert_even_when_it_fails(promtool):
    inputs = [
        info("1x60", "Running", reason="TrainerStarted", mps="not_requested"),
        *(
            {"series": f'mpstrain_mps_{name}{{namespace="lab"}}', "values": "0x60"}
            for name in ("requested", "validated")
        ),
        *counter("failed_attempts", "1+1x60", "0x60", "OOMKilled"),
    ]
    promtool.expect("MpstrainMpsLost", inputs, quiet_at=[1, 60])


@pytest.mark.parametrize(
    ("inputs", "since"),
    [
        pytest.param([held_since(0)], 0, id="no progress ever"),
        pytest.param([held_since(0), last_progress("0+60x19 1200x180")], 20, id="progress that stops"),
        pytest.param([held_since(60, "_x60 {}x140"), last_progress("0x200")], 60, id="a resumed run"),
    ],
)
def test_a_held_gpu_alerts_45_minutes_after_the_later_of_its_allocation_and_the_last_progress(promtool, inputs, since):
    saying = "Run lab/walk has held a GPU for 48m 0s without progress."
    times = {"quiet_at": [since + 45], "firing_at": [since + 48]}
    promtool.expect("MpstrainGpuHeldWithoutProgress", inputs, **times, labels=RUN, saying=saying)


@pytest.mark.parametrize(
    "inputs",
    [
        pytest.param([held_since(0), last_progress("0+60x200")], id="steady progress"),
        pytest.param([last_progress("0x200")], id="no GPU"),
        pytest.param([held_since(0, "{}x30 stale"), last_progress("0x200")], id="a GPU that was given back"),
        pytest.param([held_since(0, "_x100 {}x9"), last_progress("_x100 0 6060+60x9")], id="an operator that is back"),
    ],
)
def test_a_run_that_progresses_or_holds_no_gpu_raises_no_gpu_alert(promtool, inputs):
    promtool.expect("MpstrainGpuHeldWithoutProgress", inputs, quiet_at=[100, 101, 105])


DOWN = {
    "labels": {"severity": "critical", "namespace": "system"},
    "saying": "For 5 minutes, no operator in system has reported healthy watches.",
}


@pytest.mark.parametrize(
    "inputs",
    [
        pytest.param([series("watches_healthy", "1x9 stale")], id="gone"),
        pytest.param([series("watches_healthy", "1x9 0x20")], id="behind"),
        pytest.param(
            [series("watches_healthy", "1x9 stale"), series("watches_healthy", "1x30", job="other/mpstrain")],
            id="beside another release",
        ),
    ],
)
def test_the_operator_is_down_after_5_minutes_without_healthy_watches(promtool, inputs):
    promtool.expect("MpstrainOperatorDown", inputs, quiet_at=[9, 14], firing_at=[16], **DOWN)


def test_an_operator_that_is_replaced_within_minutes_is_not_down(promtool):
    inputs = [series("watches_healthy", "1x9 stale"), series("watches_healthy", "_x12 0 1x20", pod="second")]
    promtool.expect("MpstrainOperatorDown", inputs, quiet_at=[12, 16, 30])


def test_without_the_charts_pod_monitor_the_rules_accept_any_job(tmp_path):
    inputs = [series("watches_healthy", "1x9 stale", job="kubernetes-pods")]
    Promtool(tmp_path).expect("MpstrainOperatorDown", inputs, quiet_at=[9], firing_at=[16], **DOWN)


def test_each_alert_links_to_its_own_section_of_the_troubleshooting_page():
    rules = rules_in(render("prometheusRule.enabled=true", "prometheusRule.docsUrl=https://docs.invalid/mpstrain/"))
    headings = re.findall(r"(?m)^### (Mpstrain\w+)$", (REPOSITORY / "docs/troubleshooting.md").read_text())
    links = {alert: rule["annotations"]["runbook_url"] for alert, rule in rules.items()}
    assert links == {name: f"https://docs.invalid/mpstrain/troubleshooting.md#{name.lower()}" for name in headings}


def test_only_the_operator_may_choose_its_labels_or_use_its_metrics_names():
    objects = render("podMonitor.enabled=true")
    (operator,), (trainers,) = (
        objects["PodMonitor", name]["spec"]["podMetricsEndpoints"] for name in ("mpstrain", "mpstrain-trainers")
    )
    assert (operator["honorLabels"], trainers["honorLabels"]) == (True, False)
    (dropped,) = (step["regex"] for step in trainers["metricRelabelings"] if step["action"] == "drop")
    assert re.fullmatch(dropped, "mpstrain_operator_gpu_seconds_total")
    assert not re.fullmatch(dropped, "mpstrain_iteration")


def test_the_administrators_labels_reach_the_rules_and_the_dashboard():
    names = ("prometheusRule", "dashboard")
    objects = render(*(f"{name}.{value}" for name in names for value in ("enabled=true", f"labels.for={name}")))
    found = objects["PrometheusRule", "mpstrain"], objects["ConfigMap", "mpstrain-dashboard"]
    assert tuple(item["metadata"]["labels"]["for"] for item in found) == names


@pytest.mark.parametrize("major", [3, 4])
def test_the_rules_and_the_dashboard_each_need_one_value(major):
    without = render(major=major)
    objects = render("prometheusRule.enabled=true", "dashboard.enabled=true", major=major)
    assert objects.keys() - without.keys() == {("PrometheusRule", "mpstrain"), ("ConfigMap", "mpstrain-dashboard")}
    link = rules_in(objects)["MpstrainMpsLost"]["annotations"]["runbook_url"]
    assert link == "docs/troubleshooting.md#mpstrainmpslost"
    dashboard = objects["ConfigMap", "mpstrain-dashboard"]
    assert dashboard["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert json.loads(dashboard["data"]["mpstrain.json"]) == json.loads((CHART / "files/dashboard.json").read_text())
