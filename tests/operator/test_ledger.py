"""The bill, which must count each second once, whatever is deleted, restored or restarted."""

import json

from tests.operator.api_stand_in import Fault, Request
from tests.operator.world import with_job


def train(world, seconds, code=0):
    world.add_pod()
    world.start_trainer()
    world.wait(seconds)
    world.end_trainer(code)
    world.end_pod()
    world.reconcile()


def bill(world, operator=None):
    operator = operator or world.operator
    operator.receive_events()
    operator.write_ledger()
    (ledger,) = world.server.objects["configmaps"]
    return {key: int(text) for key, text in ledger["data"].items() if key != "counted-runs"}


def test_a_deleted_run_stays_billed_even_if_it_went_before_the_ledger_could_be_written():
    world = with_job()
    train(world, 700, code=1)
    assert bill(world) == {"2030-01.lab": 700}
    world.wait(31 * 86400)
    train(world, 140)
    world.resource = None
    world.server.faults[Request("PATCH", "configmaps")] = Fault()
    assert bill(world) == {"2030-01.lab": 700}
    assert bill(world) == {"2030-01.lab": 700, "2030-02.lab": 140}
    world.server.requests.clear()
    bill(world)
    assert world.server.requests == []


def test_neither_another_operator_nor_a_restore_bills_again_and_runs_that_are_long_gone_are_forgotten():
    world = with_job()
    train(world, 700, code=143)
    assert bill(world) == bill(world, world.new_operator()) == {"2030-01.lab": 700}
    world.restore(with_status=True)
    assert bill(world) == {"2030-01.lab": 700}
    world.reconcile()
    for total in (1400, 2100):
        train(world, 700, code=143)
        assert bill(world) == {"2030-01.lab": total}
    assert json.loads(world.server.objects["configmaps"][0]["data"]["counted-runs"]) == {"lab": {"00000001-0": 1400}}
