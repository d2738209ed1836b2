"""Under a daemon: what only a ready server can tell, word for word, and the rights that it got ready with."""

import json
import os
from pathlib import Path

import psutil
import pynvml

from mpstrain.cuda import libcuda
from mpstrain.host.process import Worker
from mpstrain.mps.control import LOG_VARIABLE, PIPE_VARIABLE, Control

control, client = Control(Path(os.environ[PIPE_VARIABLE])), Worker()
context = client.submit(libcuda.open_context, 0).result(60)
(server,) = control.servers()
commands = (
    "get_server_list",
    f"get_server_status {server}",
    f"get_client_list {server}",
    f"terminate_client {server} {client.pid}",
)
replies = {command: control.send(command, timeout=20).stdout for command in commands}
client.close()
pynvml.nvmlInit()
status = dict(line.split(":\t", 1) for line in Path("/proc/self/status").read_text().splitlines())
facts = {
    "driver": pynvml.nvmlSystemGetDriverVersion(),
    "cuda": libcuda.driver_version(),
    "context": repr(context),
    "replies": replies,
    "log": Path(os.environ[LOG_VARIABLE], "control.log").read_text().splitlines()[-40:],
    "uid": os.getuid(),
    "capabilities": status["CapEff"],
    # Kernel threads show only in the host's PID namespace.
    "host_pid_namespace": any(process.name() == "kthreadd" for process in psutil.process_iter()),
}
print(json.dumps(facts))
