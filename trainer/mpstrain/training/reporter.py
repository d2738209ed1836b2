"""Keeps the run's report current in a file, and serves it with Prometheus metrics when asked to."""

import hmac
import os
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from mpstrain.api.report import REPORT_BYTES, Report, encode
from mpstrain.config.keys import invalid


class Reporter:
    def __init__(self, identifier: str = "", file: Path | None = None) -> None:
        self.report = Report(kind="report", version=1, id=identifier)
        self._lock = threading.RLock()
        self._file_size = REPORT_BYTES
        try:
            self._file = os.open(file, os.O_WRONLY | os.O_CREAT, 0o644) if file else None
        except OSError as error:
            raise invalid(f"cannot open the report file {file}: {error.strerror}.") from None
        self.update()

    def update(self, **fields: object) -> None:
        with self._lock:
            self.report = self.report.model_copy(update=fields)
            if self._file is not None:
                # The file gets one write that covers it, and no truncate or rename, so it is whole whenever we are
                # killed.
                self._file_size = os.pwrite(self._file, encode(self.report).ljust(self._file_size), 0)

    def serve(self, host: str, port: int, token: str = "") -> None:
        """With a token, only /readyz answers a caller that does not send it."""
        reporter = self

        class Server(socketserver.ThreadingTCPServer):
            address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
            allow_reuse_address = daemon_threads = True

            def handle_error(self, *_: object) -> None:
                """A caller that hangs up is not the run's problem."""

        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                path, _, query = self.path.partition("?")
                # Prometheus can give each pod a parameter of its own, but not a header.
                sent = self.headers.get("Authorization", "").removeprefix("Bearer ") or query.removeprefix("token=")
                if token and path != "/readyz" and not hmac.compare_digest(sent.encode(), token.encode()):
                    status, kind, body = 401, "text/plain", b"send the run's token: on a cluster, that is the pod's UID"
                else:
                    status, kind, body = _answer(path, reporter.report)
                self.send_response(status)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_: object) -> None:
                """Logs nothing, because the kubelet asks every few seconds."""

        try:
            server = Server((host, port), Handler)
        except OSError as error:
            raise invalid(f"cannot serve the report on {host}:{port}: {error.strerror}.") from None
        threading.Thread(target=server.serve_forever, name="report", daemon=True).start()


def _answer(path: str, report: Report) -> tuple[int, str, bytes]:
    if path == "/report":
        return 200, "application/json", encode(report)
    if path == "/metrics":
        return 200, "text/plain; version=0.0.4", _metrics(report)
    if path == "/readyz":
        return 503 if report.state == "starting" else 200, "text/plain", report.state.encode()
    return 404, "text/plain", b"try /report, /metrics or /readyz"


def _metrics(report: Report) -> bytes:
    from prometheus_client import CollectorRegistry, Gauge, generate_latest

    registry = CollectorRegistry()
    if sharing := report.cuda_process_sharing:
        Gauge("mpstrain_mps_requested", "Whether MPS was asked for.", registry=registry).set(bool(sharing.configured))
        Gauge("mpstrain_mps_validated", "Whether the probe passed.", registry=registry).set(sharing.validated)
    for prefix, block in (("mpstrain", report.progress), ("mpstrain_replay", report.replay_ingress)):
        for name, value in block or ():
            if isinstance(value, int | float) and block:
                meaning = type(block).model_fields[name].description or ""
                label = "iterations_planned" if name == "total" else name
                Gauge(f"{prefix}_{label}", meaning, registry=registry).set(value)
    return generate_latest(registry)
