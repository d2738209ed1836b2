"""Runs a program and turns its failure into one error that carries the program's own words."""

import contextlib
import shlex
import subprocess
import sys
import threading
import time


class TestbedError(Exception):
    """The testbed could not do what was asked; the message says why."""

    __test__ = False  # pytest would collect it by its name.


class Unavailable(TestbedError):
    """This machine cannot run that part of the testbed at all."""


@contextlib.contextmanager
def or_unavailable(what):
    """For steps that test the machine and not the product: any failure of theirs is a reason to do without."""
    try:
        yield
    except (TestbedError, OSError) as error:
        raise Unavailable(f"{what}: {error}") from None


def run(*command, check=True, **options):
    """Return the finished process, with its output as text."""
    command = [str(word) for word in command]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    except FileNotFoundError:
        raise Unavailable(f"{command[0]} is not installed") from None
    if check and done.returncode:
        said = (done.stdout + done.stderr).strip()[-6000:]
        raise TestbedError(f"`{shlex.join(command)}` exited {done.returncode}:\n{said}")
    return done


def run_aloud(*command, **options):
    """Runs a long command, whose output goes to ours."""
    command = [str(word) for word in command]
    if code := subprocess.call(command, **options):
        raise TestbedError(f"`{shlex.join(command)[:200]}` exited {code}; its output is above")


def wait_until(condition, what, timeout=120, interval=0.25, explain=str):
    """Return the first true value of `condition()`. On time-out, the error adds `explain()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TestbedError(f"waited {timeout} s for {what}\n{explain()}".strip())
        time.sleep(interval)
    return value


def say(message):
    print(f"testbed: {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def taking_long(what, every=30):
    """Says what has begun, and then now and again for how long it has gone on."""
    started, ended = time.monotonic(), threading.Event()

    def remind():
        while not ended.wait(every):
            say(f"still {what}, after {time.monotonic() - started:.0f} s")

    say(what)
    threading.Thread(target=remind, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
