"""Deleting runs, their results and whole namespaces, which must cost no other run anything."""

import pytest

from tests.cluster.lab import new_lab, refused, tiny
from tests.testbed.cluster import SYSTEM
from tests.testbed.commands import wait_until

pytestmark = pytest.mark.cluster


def test_a_retrys_results_outlive_its_resource_and_the_run_that_it_went_on_from(lab, tmp_path):
    lab.apply(tiny("first") | {"metadata": {"name": "first", "labels": {"team": "a"}}})
    first = lab.cluster.results(lab.until("first", phase="Succeeded"))
    retry = lab.plugin("retry", "first", "iterations=30").stdout.strip()
    second = lab.cluster.results(lab.until(retry, phase="Succeeded"))
    lab.kubectl("delete", "cmt", retry, "--cascade=foreground")
    assert len(lab.plugin("fetch", "-l", "team=a", "-o", tmp_path / "both").stdout.split()) == 2

    assert first.name in lab.plugin("delete", "first", code=2).stdout
    assert (first.exists(), len(lab.items("cmt"))) == (True, 1)
    assert f"also holds {second.name}" in lab.plugin("delete", "first", "--yes").stderr
    assert (first.exists(), lab.items("cmt")) == (False, [])
    lab.plugin("fetch", "-l", "team=a", "-o", tmp_path / "one")
    assert [path.parent.name for path in tmp_path.glob("one/*/run_summary.json")] == [second.name]

    lab.plugin("delete", retry, "--yes")
    wait_until(lambda: not lab.items("pvc,configmaps", "-l", "mpstrain.dev/run"), "the claim and the bookmark to go")


def test_a_deleted_namespace_stops_neither_the_others_nor_an_upgrade(reinstalled, lab):
    cluster = reinstalled
    with new_lab(cluster) as other:
        both = f"operator.namespaces={{{other.namespace},{lab.namespace}}}"
        cluster.install(both)
    wait_until(lambda: not cluster.get("namespace", other.namespace), "the namespace to go")
    # The new value restarts the operator, which must start with one namespace refusing it.
    cluster.install(both, "operator.workers=3")
    lab.apply(refused("served"))
    assert lab.until("served", phase="Failed")["status"]["pod"]["exitCode"] == 2
    (operator,) = cluster.items("pods", "-n", SYSTEM, "-l", "app.kubernetes.io/name=mpstrain-operator")
    assert operator["status"]["containerStatuses"][0]["restartCount"] == 0
