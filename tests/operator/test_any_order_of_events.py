"""Hypothesis plays the cluster and the user around two real operators, whose watches lag and whose requests fail."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.operator.api_stand_in import Fault, Request
from tests.operator.world import DELETE_JOB, DELETE_POD, KEY, PATCH_JOB, PATCH_STATUS, World, with_job

OPERATORS = st.sampled_from([0, 1])
# A request that fails, and whether it took effect all the same.
FAULTS = st.none() | st.tuples(
    st.sampled_from([PATCH_STATUS, PATCH_JOB, DELETE_JOB, DELETE_POD, Request("GET", "pods")]), st.booleans()
)


class Cluster(RuleBasedStateMachine):
    @initialize(
        device=st.sampled_from(["cuda", "cpu"]),
        deadline=st.sampled_from([None, 100]),
        ttl=st.sampled_from([None, 0, 50]),
        members=st.sampled_from([None, [{"name": "a"}, {"name": "b"}]]),
    )
    def apply(self, device, deadline, ttl, members):
        limits = {"backoffLimit": 2, "startDeadlineSeconds": deadline, "ttlSecondsAfterFinished": ttl}
        self.world = with_job(device=device, **limits, **{"members": members} if members else {})
        self.has_members = bool(members)
        # The second has seen nothing yet, so its first events tell it of a run that has no Job.
        self.operators = [self.world.operator, self.world.new_operator()]
        self.stage, self.proven, self.final = "none", set(), None

    def job_goes_on(self):
        job = self.world.job
        return job and not job["status"].get("conditions") and not job["spec"]["suspend"]

    @rule(code=st.sampled_from([0, 0, 1, 2, 3, 137, 143]), readable=st.booleans(), silent=st.booleans())
    def the_pod_goes_one_step_on(self, code, readable, silent):
        world = self.world
        if self.stage == "none" and self.job_goes_on():
            world.add_pod()
            self.stage = "pending"
        elif self.stage == "pending" and "deletionTimestamp" not in world.pod["metadata"]:
            world.start_trainer()
            self.stage = "running"
        elif self.stage == "running":
            one_is_silent = silent and self.has_members
            nothing = dict.fromkeys(("cuda_process_sharing", "replay_ingress"))
            world.end_trainer(code, None if readable else "", members={"b": nothing} if one_is_silent else None)
            self.proven |= {world.pod["metadata"]["uid"]} if readable and not one_is_silent else set()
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
    @rule(newest=st.booleans())
    def a_pod_is_removed(self, newest):
        self.world.pods.pop(-newest)

    @precondition(lambda self: self.world.pods_made > 1 and self.world.status.job)
    @rule()
    def the_job_is_deleted(self):
        self.world.job = None

    @rule(suspend=st.booleans())
    def the_user_suspends_or_resumes(self, suspend):
        self.world.change_spec(suspend=suspend)

    @rule(seconds=st.sampled_from([1, 30]))
    def time_passes(self, seconds):
        self.world.wait(seconds)

    @rule(which=OPERATORS, lost=st.integers(0, 3), received=st.integers(0, 6), fault=FAULTS, restart=st.booleans())
    def an_operator_works_under_adversity(self, which, lost, received, fault, restart):
        """Its watch loses some events and trails the rest, a request may fail, and it may have just restarted."""
        if restart and lost:
            self.operators[which] = self.world.new_operator()
            self.operators[which].lose_events()
            self.operators[which].list_afresh()
        operator = self.operators[which]
        operator.lose_events(lost)
        operator.receive_events(received)
        if fault:
            request, applied = fault
            self.world.server.faults[request] = Fault(applied=applied)
        operator.work_once()
        self.world.server.faults.clear()

    @rule(which=OPERATORS, pulled=st.booleans())
    def an_operator_catches_up(self, which, pulled):
        world, operator = self.world, self.operators[which]
        operator.receive_events()
        operator.list_afresh()
        if pulled and self.stage == "running":
            operator.reports.report = world.live_report()
            self.proven.add(world.pod["metadata"]["uid"])
        # This stands for a back-off after a failed pass running out, or for the pulled report arriving.
        operator.queue.add(KEY)
        operator.work_until_idle()
        self.sync_job()
        operator.work_until_idle()

        world.server.requests.clear()
        operator.reconcile(KEY)
        assert all(request.method == "GET" for request in world.server.requests), "a settled run caused a write"
        if world.status.final:
            assert world.job is None or world.job["status"].get("conditions"), "a final run still holds its GPU"
        else:
            assert world.job is not None
            assert not world.job["status"].get("conditions"), "a finished Job's run is not final"
            assert world.job["spec"]["suspend"] == world.resource["spec"].get("suspend", False)

    def sync_job(self):
        """Plays the Job controller, which answers a change of `suspend` in the Job's status."""
        if (job := self.world.job) and job["spec"]["suspend"]:
            job["status"].pop("startTime", None)
        elif job:
            job["status"].setdefault("startTime", self.world.stamp())

    @invariant()
    def a_final_state_never_changes(self):
        status = self.world.status
        if self.final or status.final:
            frozen = status.model_dump(
                exclude={"observed_generation": True, "conditions": {"__all__": {"observed_generation"}}}
            )
            self.final = self.final or frozen
            assert frozen == self.final

    @invariant()
    def nothing_is_true_without_evidence(self):
        world, status = self.world, self.world.status
        world.server.commit()
        assert world.jobs_made == 1
        assert status.attempts <= world.pods_made
        assert status.retries <= 2
        for kind in ("MpsValidated", "ReplayIntact"):
            if world.condition(kind)[0] == "True":
                assert status.evidence.pod_uid == status.pod.uid
                assert status.pod.uid in self.proven
        if status.phase == "Succeeded" and status.process_sharing == "mps":
            assert world.condition("MpsValidated")[0] == "True"
        assert (
            sum(world.condition(kind)[0] == "True" for kind in ("Complete", "Failed", "Suspended", "Reconciling")) == 1
        )


TestCluster = Cluster.TestCase
TestCluster.settings = settings(max_examples=150, stateful_step_count=50)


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
    untimed = {"conditions": {"__all__": {"last_transition_time"}}, "validation_time": True, "last_progress_time": True}
    assert watched.status.model_dump(exclude=untimed) == slept.status.model_dump(exclude=untimed)
