"""The operator on the testbed. Its runs are suspended, so that each gets a Job and none gets a pod."""

import asyncio
import contextlib
import json
import secrets
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from mpstrain_operator.controller.api import Api
from mpstrain_operator.objects import TRAININGS
from tests.cluster.lab import Lab, tiny
from tests.cluster.operators import Operators
from tests.testbed import lifecycle
from tests.testbed.cache import REPOSITORY
from tests.testbed.commands import wait_until
from tests.testbed.node import layout

FINISHED = json.loads((REPOSITORY / "tests/formats/1/resource.json").read_text())


@contextlib.contextmanager
def fresh_lab(cluster):
    lab = Lab(cluster, f"bench-{secrets.token_hex(3)}")
    cluster.add_namespace(lab.namespace)
    with (
        tempfile.TemporaryDirectory() as folder,
        Operators(lab, Path(folder), relist_seconds=60, relayed=False) as operators,
    ):
        yield lab, operators


def create_at_once(lab, runs):
    """A run that has a status gets that too."""

    async def create_all():
        api, waiting = await Api.connect(str(layout.KUBECONFIG)), iter(runs)

        async def sender():
            for run in waiting:
                made = (await api.create(TRAININGS.path(lab.namespace), run))["metadata"]
                if "status" in run:
                    # The operator takes a status that was written for another UID to come from a backup.
                    status = run["status"] | {"resourceUid": made["uid"]}
                    await api.patch(f"{TRAININGS.path(lab.namespace, made['name'])}/status", {"status": status})

        await asyncio.gather(*(sender() for _ in range(16)))
        await api.close()

    asyncio.run(create_all())


def seconds_until_each_has_its_job(lab, count):
    batch = secrets.token_hex(3)
    runs = [tiny(f"{batch}-{i}", suspend=True, storage={"ephemeral": True}) for i in range(count)]
    for run in runs:
        run["metadata"]["labels"] = {"batch": batch}
    shown = '-ojsonpath={.metadata.name} {.status.job.uid}{"\\n"}'
    # kubectl lists before it watches, and a list of every run would be part of the time.
    command = ["kubectl", "get", "cmt", "-n", lab.namespace, "-l", f"batch={batch}", "--watch-only", shown]
    with subprocess.Popen(command, env=lab.cluster.environment, stdout=subprocess.PIPE, text=True) as watch:
        time.sleep(3)
        started, done = time.perf_counter(), set()
        create_at_once(lab, runs)
        while len(done) < count:
            name, _, job = watch.stdout.readline().strip().partition(" ")
            done |= {name} if job else set()
        watch.kill()
    return time.perf_counter() - started


def burst():
    times = {"ours": [], "textbook": []}
    with lifecycle.running() as cluster:
        for name in [*times] * 3:
            with fresh_lab(cluster) as (lab, operators):
                if name == "ours":
                    operators.keep(1)
                else:
                    # It writes to the run itself, which our service account may not.
                    (operators.folder / "kubeconfig").write_text(layout.INNER_KUBECONFIG.read_text())
                    operators.start("-m", "tests.benchmarks.textbook_operator", operators.folder / "settings.json")
                seconds_until_each_has_its_job(lab, 1)
                times[name].append(seconds_until_each_has_its_job(lab, 500))
                cluster.kubectl("delete", "--raw", TRAININGS.path(lab.namespace))
            cluster.kubectl("delete", "namespace", lab.namespace, "--timeout=10m")
    return {"seconds": times, "ratio": median(times["textbook"]) / median(times["ours"])}


def scale():
    """Its 11,000 runs go with the cluster: deleting them would take longer than all the rest."""
    lifecycle.down()
    metrics = {}
    with lifecycle.running() as cluster, fresh_lab(cluster) as (lab, operators):

        def measure(label, count, batches=1):
            process = psutil.Process(operators.keep_until_ready(1)[0].pid)
            settle(process)
            spent = median(seconds_until_each_has_its_job(lab, count) for _ in range(batches))
            settle(process)
            writes = len(cluster.audit(lab.namespace))
            time.sleep(5)
            metrics[label] = {
                "ms_per_run": 1000 * spent / count,
                "rss_mib": process.memory_info().rss / 2**20,
                "writes_when_settled": len(cluster.audit(lab.namespace)) - writes,
            }

        measure("100", 100)
        measure("1,000", 900)
        operators.kill(*operators.running)
        create_at_once(lab, (FINISHED | {"metadata": {"name": f"finished-{i}"}} for i in range(10_000)))
        measure("100 more, beside 10,000 finished", 100, batches=3)
    return metrics


def settle(process):
    wait_until(lambda: process.cpu_percent(interval=2) < 2, "the operator to be idle", 600)
