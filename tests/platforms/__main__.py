"""`make test-platforms`: runs the checks that are named, or all. One that this machine cannot run says why."""

import sys

from tests.platforms import cgroup_v2, docker, old_kubernetes, other_system
from tests.testbed import lifecycle
from tests.testbed.commands import TestbedError, Unavailable

CHECKS = {
    "cgroup-v2": cgroup_v2.check,
    "docker": docker.check,
    "kubernetes-1.30": old_kubernetes.check,
    "ubuntu": lambda: other_system.check(other_system.UBUNTU),
    "debian": lambda: other_system.check(other_system.DEBIAN),
}


def outcome_of(check):
    try:
        check()
    except Unavailable as reason:
        return f"NOT RUN: {reason}"
    except TestbedError as error:
        return f"FAILED: {error}"
    return "passed"


if unknown := set(sys.argv[1:]) - CHECKS.keys():
    sys.exit(f"unknown check {unknown.pop()}. Choose among {', '.join(CHECKS)}.")
if reason := lifecycle.obstacle():
    sys.exit(f"these checks cannot run here: {reason}")
outcomes = {name: outcome_of(CHECKS[name]) for name in sys.argv[1:] or CHECKS}
for name, outcome in outcomes.items():
    print(f"{name}: {outcome}")
sys.exit(set(outcomes.values()) != {"passed"})
