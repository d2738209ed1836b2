"""One operator, made of the real informer, cache, queue, worker and reconciler, that moves only when a test says so."""

import asyncio
import contextlib
import functools

from mpstrain_operator.controller.api import Api
from mpstrain_operator.controller.cache import Cache
from mpstrain_operator.controller.events import EventRecorder
from mpstrain_operator.controller.informer import LABEL_SELECTORS, Informer
from mpstrain_operator.controller.ledger import Ledger
from mpstrain_operator.controller.manager import reconcile_next
from mpstrain_operator.controller.queue import WorkQueue
from mpstrain_operator.controller.reconciler import Reconciler
from tests.operator.api_stand_in import has_label

_WATCHED = {kind.plural: kind for kind in LABEL_SELECTORS}


class StandInReportPuller:
    """Gives the report that a test has put there, and remembers where it was told to pull from."""

    report = address = None

    def latest(self, key):
        return self.report

    def follow(self, key, address, token=""):
        if self.address not in (None, address):
            self.report = None
        self.address = address


class Operator:
    def __init__(self, server, loop, settings, clock):
        self._server, self._run = server, loop.run_until_complete
        api = Api(server)
        self.cache, self.queue, self.reports = Cache(), WorkQueue(), StandInReportPuller()
        self._new_informer = functools.partial(Informer, api, self.cache, self.queue, settings)
        self.informer = self._new_informer()
        self._events = EventRecorder(api, self.queue)
        self._reconciler = Reconciler(api, self.cache, self.reports, self._events, settings, clock)
        self._ledger = Ledger(api, self.cache, settings, clock, self.informer.refused)
        self._position = 0

    def receive_events(self, count=None):
        """Delivers the watch events that are outstanding, or only the first `count` of them."""
        for plural, item, deleted in self.lose_events(count):
            if (kind := _WATCHED.get(plural)) and has_label(item, LABEL_SELECTORS[kind]):
                self.informer.on_event(kind, item, deleted=deleted)

    def lose_events(self, count=None):
        self._server.commit()
        events = self._server.watch_events[self._position :][:count]
        self._position += len(events)
        return events

    def relist(self):
        return self._run(self.informer.relist())

    def list_afresh(self):
        """Lists with a new informer, which holds no earlier lost event against its watches."""
        self.informer = self._new_informer()
        assert self.relist()

    def reconcile(self, key):
        """Makes a pass from the cache as it is, whether or not the run is queued."""
        return self._run(self._reconciler.reconcile(key))

    def work_once(self):
        if len(self.queue):
            self._run(reconcile_next(self.queue, self._reconciler))

    def work_until_idle(self):
        """Makes only the passes that events and timers call for."""
        for _ in range(20):
            self.receive_events()
            if not len(self.queue):
                return
            self.work_once()
        raise AssertionError("the operator never comes to rest")

    def write_ledger(self):
        self._run(self._ledger.write())

    def post_events(self):
        with contextlib.suppress(TimeoutError):
            self._run(asyncio.wait_for(self._events.keep_posting(), 60))
