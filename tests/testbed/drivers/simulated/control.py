#!/usr/bin/env -S python3 -IS
"""A stand-in for nvidia-cuda-mps-control, whose server gets ready without a GPU.

Replies that NVIDIA's program can give without a GPU are held equal to it by a test. Those of a
ready server follow NVIDIA's manual.
"""

import fcntl
import os
import select
import socket
import struct
import sys
import time

PIPES = os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
CONTROL = f"{PIPES}/control"
FAULTS = os.environ.get("SIMULATED_FAULTS", "")


def log(text, who="Control"):
    print(f"[{time.strftime('%F %T')}.000 {who} {os.getpid():5}] {text}", flush=True)


def unix_socket():
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class Daemon:
    def __init__(self):
        self.server = None
        self.gpus = b""
        self.clients = {}
        self.initializing = "server-waits-for-a-client" in FAULTS
        self.faulted = False
        self.status = 0
        self.quitting = False

    def start_server(self, uid):
        import subprocess  # Slow to import, and a query does not need it.

        if self.server:
            return
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.server = subprocess.Popen(["nvidia-cuda-mps-server"], **pipes)
        log(f"Starting new server {self.server.pid} for user {uid}")
        self.gpus = self.server.stdout.readline().strip()
        if not self.gpus:
            log(f"Failed to start : {self.server.stderr.read().decode().strip()}", "Other")
            self.server_ended()
        elif "server-never-logs-ready" not in FAULTS:
            log(f"NEW SERVER {self.server.pid}: Ready")

    def server_ended(self):
        log(f"Server {self.server.pid} exited with status {self.server.wait()}")
        self.server, self.status = None, 1
        for connection in list(self.clients):
            self.drop(connection)

    def drop(self, connection):
        del self.clients[connection]
        self.faulted = self.faulted and bool(self.clients)
        connection.close()

    def answer(self, words):
        server = str(self.server.pid) if self.server else None
        match words:
            case ["get_default_active_thread_percentage"]:
                return ["100.0"]
            case ["get_server_list"]:
                return [server] if server else []
            case ["start_server", "-uid", uid]:
                self.start_server(uid)
                return []
            case ["start_server", *_]:
                return ["A user id (UID) is required to start a new server"]
            case ["get_client_list"]:
                return ["Server 0 not found"]
            case ["get_client_list" | "get_server_status", pid] if pid != server:
                return [f"Server {pid} not found"]
            case ["get_client_list", _]:
                return [str(pid) for pid in self.clients.values()]
            case ["get_server_status", _]:
                return ["FAULT" if self.faulted else "INITIALIZING" if self.initializing else "ACTIVE"]
            case ["terminate_client", pid, _] if pid != server:
                return [f"Server {pid} not found", f"Server {pid} not found!", "1"]
            case ["terminate_client", _, client]:
                found = [c for c, pid in self.clients.items() if str(pid) == client]
                for connection in found:
                    self.drop(connection)
                return ["0"] if found else [f"Invalid process {client}!", "1"]
            case ["quit", *_]:
                self.quitting = True
                return []
        return [f'Unknown command "{words[0]}"']

    def accept(self, connection):
        log("Accepting connection...")
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, _ = struct.unpack("3i", credentials)
        request = connection.recv(4096).decode()
        if request == "client" and self.faulted:
            log(f"Client {pid} refused: the server is not ready")
            connection.send(b"not ready")
        elif request == "client" and os.getuid() in (0, uid):
            log(f"NEW CLIENT {pid} from user {uid}")
            self.start_server(uid)
            if self.server:
                self.clients[connection] = pid
                self.initializing = False
                connection.send(self.gpus)
                return
        elif request.startswith("ui "):
            log("NEW UI")
            log(f"Cmd:{request[3:]}")
            reply = self.answer(request.split()[1:])
            for line in (*reply, "UI closed"):
                log(line)
            connection.send("".join(f"{line}\n" for line in reply).encode())
        connection.close()

    def serve(self, listener):
        while not self.quitting:
            server = [self.server.stdout] if self.server else []
            ready = select.select([*server, *self.clients, listener], [], [])[0][0]
            if ready in server and ready.readline():
                # The fault hits every client, and the server recovers once all of them have left.
                self.faulted = bool(self.clients)
            elif ready in server:
                self.server_ended()
            elif ready is not listener:
                self.drop(ready)
            else:
                try:
                    self.accept(listener.accept()[0])
                except ConnectionError:
                    log("Unable to accept connection")
        if self.server:
            self.server.communicate()
        log(f"Exit with status {self.status}")
        return self.status


def run_daemon():
    if len(os.fsencode(PIPES)) > 87:
        return 1
    os.umask(0)
    lock = os.open(f"{CONTROL}_lock", os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return "An instance of this daemon is already running"
    if os.path.lexists(CONTROL):
        os.unlink(CONTROL)  # noqa: PTH108
    listener = unix_socket()
    listener.bind(CONTROL)
    listener.listen(128)
    log(f"Starting control daemon using socket {CONTROL} (simulated GPU)")
    return Daemon().serve(listener)


def ask():
    for command in filter(str.strip, sys.stdin):
        with unix_socket() as connection:
            try:
                connection.connect(CONTROL)
            except OSError:
                return "Cannot find MPS control daemon process"
            connection.send(f"ui {command.strip()}".encode())
            sys.stdout.write(connection.recv(65536).decode())
    return 0


if sys.argv[1:] not in ([], ["-f"]):
    sys.exit("The simulated control program takes -f, or commands on its standard input")
sys.exit(run_daemon() if sys.argv[1:] else ask())
