"""Hypothesis plays the cluster, the user and an operator that looks only now and then."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from mpstrain_operator.plan.model import GONE
from tests.operator.world import World, with_job


class Cluster(RuleBasedStateMachine):
    @initialize(
        device=st.sampled_from(["cuda", "cpu"]),
        deadline=st.sampled_from([None, 100]),
        ttl=st.sampled_from([None, 0, 50]),
    )
    def apply(self, device, deadline, ttl):
        self.world = with_job(device=device, backoffLimit=2, startDeadlineSeconds=deadline, ttlSecondsAfterFinished=ttl)
        self.stage, self.proven, self.final, self.unreadable = "none", set(), None, False

    def job_goes_on(self):
        job = self.world.job
        return job and not job["status"].get("conditions") and not job["spec"]["suspend"]

    @rule(code=st.sampled_from([0, 0, 1, 2, 3, 137, 143]), readable=st.booleans())
    def the_pod_goes_one_step_on(self, code, readable):
        world = self.world
        if self.stage == "none" and self.job_goes_on():
            world.add_pod()
            self.stage = "pending"
        elif self.stage == "pending" and "deletionTimestamp" not in world.pod["metadata"]:
            world.start_trainer()
            self.stage = "running"
        elif self.stage == "running":
            world.end_trainer(code, None if readable else "")
            self.proven |= {world.pod["metadata"]["uid"]} if readable else set()
            self.stage = "ended"
        elif self.stage != "none":
            world.end_pod()
            self.stage = "none"

    @precondition(lambda self: self.stage == "pending" and self.world.status.process_sharing == "mps")
    @rule()
    def the_sidecar_fails(self):
        self.world.fail_sidecar()
        self.stage = "doomed"

    @precondition(lambda self: self.stage == "none" and self.world.pods)
    @rule(seen=st.booleans(), newest=st.booleans())
    def a_pod_is_removed(self, seen, newest):
        if seen:
            self.world.pods[-newest][GONE] = True
        else:
            self.world.pods.pop(-newest)

    @precondition(lambda self: self.world.pods_made > 1)
    @rule()
    def the_job_is_deleted(self):
        self.world.job = None

    @rule(suspend=st.booleans())
    def the_user_suspends_or_resumes(self, suspend):
        self.world.run["spec"]["suspend"] = suspend
        self.world.run["metadata"]["generation"] += 1

    @rule(seconds=st.sampled_from([1, 30]))
    def time_passes(self, seconds):
        self.world.wait(seconds)

    @rule(pulled=st.booleans())
    def the_operator_looks(self, pulled):
        world, report = self.world, None
        if pulled and self.stage == "running":
            report = world.live_report()
            self.proven.add(world.pod["metadata"]["uid"])
        world.reconcile(report=report)
        world.pods = [pod for pod in world.pods if GONE not in pod]
        world.reconcile(report=report)
        settled = world.status
        assert (world.reconcile().write, world.status) == (None, settled), "a settled run caused a write"
        if settled.final:
            frozen = settled.model_dump(
                exclude={"observed_generation": True, "conditions": {"__all__": {"observed_generation"}}}
            )
            self.final = self.final or frozen
            assert frozen == self.final, "a final state changed"
            assert world.job is None or world.job["status"].get("conditions"), "a final run still holds its GPU"
        else:
            assert world.job is not None
            assert not world.job["status"].get("conditions"), "a finished Job's run is not final"

    @invariant()
    def nothing_is_true_without_evidence(self):
        world, status = self.world, self.world.status
        assert world.jobs_made == 1
        assert status.attempts <= world.pods_made
        assert status.retries <= 2
        for kind in ("MpsValidated", "ReplayIntact"):
            if world.verdict(kind)[0] == "True":
                assert status.evidence.pod_uid == status.pod.uid
                assert status.pod.uid in self.proven
        if status.phase == "Succeeded" and status.process_sharing == "mps":
            assert world.verdict("MpsValidated")[0] == "True"
        assert sum(world.verdict(kind)[0] == "True" for kind in ("Complete", "Failed", "Suspended", "Reconciling")) == 1


TestCluster = Cluster.TestCase
TestCluster.settings = settings(max_examples=150, stateful_step_count=40)


def test_an_operator_that_slept_through_a_run_reaches_the_same_end():
    watched, slept = with_job(), World()
    slept.reconcile()
    for world in (watched, slept):
        for code in (1, 143, 0):
            for step in (
                world.add_pod,
                world.start_trainer,
                lambda world=world, code=code: world.end_trainer(code),
                world.end_pod,
            ):
                step()
                if world is watched:
                    world.reconcile()
    slept.reconcile()
    untimed = {"conditions": {"__all__": {"last_transition_time"}}, "validation_time": True}
    assert watched.status.model_dump(exclude=untimed) == slept.status.model_dump(exclude=untimed)
