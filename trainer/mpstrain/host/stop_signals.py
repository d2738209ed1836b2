"""Names the signals that ask a program to stop in good order."""

import signal


def stop_signals() -> list[signal.Signals]:
    """Batch schedulers send SIGUSR1 or SIGUSR2 before they end a job. Under `nohup`, a hang-up stays ignored."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, *hang_up]
