"""Implements the `mpstrain-operator` command. Whatever affects the whole process, logging and signals, is set here."""

import argparse
import asyncio
import logging
import os
import signal
import sys
from pathlib import Path

from mpstrain.api.errors import MpstrainError
from mpstrain_operator.controller.manager import Endpoint, operate
from mpstrain_operator.settings import Settings, load_settings

log = logging.getLogger(__name__)


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs each CudaMpsTraining as a Job.")
    parser.add_argument("--settings", type=Path, required=True, help="the JSON file that the chart makes")
    parser.add_argument("--host", default="127.0.0.1", help="the address for /healthz, /readyz and /metrics")
    parser.add_argument("--port", type=int, default=8080)
    arguments = parser.parse_args()
    endpoint = Endpoint(arguments.host, arguments.port, os.environ.get("MPSTRAIN_METRICS_TOKEN", ""))
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("kopf").setLevel(logging.WARNING)
    try:
        code = asyncio.run(_operate_until_signal(load_settings(arguments.settings), endpoint))
    except MpstrainError as error:
        log.error("%s", error)
        code = error.exit_code
    sys.exit(code)


async def _operate_until_signal(settings: Settings, endpoint: Endpoint) -> int:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return await operate(settings, os.environ.get("KUBECONFIG"), endpoint, stop)
