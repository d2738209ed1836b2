"""After any accident, `mps start` gives one working daemon, and `mps stop` leaves none."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from mpstrain.mps import discovery
from mpstrain.mps.watch import DaemonWatch
from tests.programs import has_ended
from tests.testbed.commands import wait_until


def family(pid):
    return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]


def clean_tmp(daemon, _):
    shutil.rmtree(daemon["pipe_directory"])


def kill_the_supervisor(daemon, _):
    os.kill(daemon["pid"], signal.SIGKILL)


def kill_every_python(daemon, _):
    supervisor = psutil.Process(daemon["pid"])
    for child in supervisor.children():
        # One that asks the daemon for its server's status lives only for a moment.
        with contextlib.suppress(psutil.NoSuchProcess):
            if "-c" in child.cmdline():
                child.kill()
    supervisor.kill()


def freeze_all(daemon, _):
    for pid in family(daemon["pid"]):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)


def lose_the_record(_, machine):
    for record in machine.home.glob("state/mpstrain/daemons/*.json"):
        record.unlink()


ACCIDENTS = [clean_tmp, kill_the_supervisor, kill_every_python, freeze_all, lose_the_record]


@pytest.mark.slow
@pytest.mark.parametrize("accident", ACCIDENTS)
def test_start_gives_one_working_daemon(simulated, accident):
    before = simulated.start()
    old = family(before["pid"])
    accident(before, simulated)
    after = simulated.start()
    assert simulated.probe(code=0)["server_pid"] == after["server_pid"]
    assert {pid for pid in old if not has_ended(pid)} <= set(family(after["pid"]))


@pytest.mark.slow
@pytest.mark.parametrize("accident", ACCIDENTS)
def test_stop_leaves_none(simulated, accident):
    daemon = simulated.start()
    processes = family(daemon["pid"])
    accident(daemon, simulated)
    simulated.mpstrain("mps", "stop")
    wait_until(lambda: all(map(has_ended, processes)), "every process to end", 5)
    simulated.mpstrain("mps", "status", code=1)


def test_a_daemon_that_has_lost_only_its_plain_files_is_kept(simulated):
    daemon = simulated.start()
    for path in Path(daemon["pipe_directory"]).glob("*.json"):
        path.unlink()
    assert simulated.start()["server_pid"] == daemon["server_pid"]


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
def test_mps_run_leaves_no_daemon_when_its_terminal_closes_or_it_is_killed(simulated, number):
    running = simulated.started(
        "mps", "run", "--", "sh", "-c", "echo; exec sleep 99", stdout=subprocess.PIPE, process_group=0
    )
    running.stdout.readline()
    processes = family(running.pid)
    os.killpg(running.pid, number)
    assert running.wait(30) == (129 if number == signal.SIGHUP else -9)
    wait_until(lambda: all(map(has_ended, processes)), "every process to end", 10)


class StandInControl:
    def __init__(self):
        self.sent = []

    def clients(self, _):
        return [7]

    def send(self, command, timeout):
        self.sent.append(command)


def test_only_a_listed_client_in_the_servers_own_pid_namespace_is_evicted(simulated):
    control, visible, elsewhere = StandInControl(), simulated.start()["server_pid"], 2**22 + 1
    for server, client in ((elsewhere, 7), (visible, 8), (visible, 7)):
        DaemonWatch(discovery.Daemon(control, "", {}), server).evict(client)
    assert control.sent == [f"terminate_client {visible} 7"]
