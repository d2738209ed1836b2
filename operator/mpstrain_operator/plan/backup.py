"""Lets a run outlive a backup and a restore, which give its resource a new UID and often drop its status.

The operator keeps a record of the status in an annotation, which every backup keeps and which the user's own file does
not have. So a restored resource goes on where it was, and the original file, applied again, starts afresh.
"""

import hashlib
import json
import re

from pydantic import ValidationError

from mpstrain.api.errors import InputError
from mpstrain.api.schema import DNS_LABEL
from mpstrain.api.spec import MUTABLE_FIELDS, RECORD_ANNOTATION, parse_resource
from mpstrain.api.status import Output, Phase, Status, Stored
from mpstrain_operator.objects import Object, created_at, is_being_deleted, uid_of

# A run that has not ended takes these along. The rest describes a Job and pods that a restore does not bring back.
_CARRIED_FIELDS = (
    "output",
    "progress",
    "members",
    "usage",
    "attempts",
    "start_time",
    "validation_time",
    "last_progress_time",
    "resource_uid",
)


class _Record(Stored):
    # A copy of the resource under another name, or with another spec, is another run.
    fingerprint: str
    status: Status


def status_to_start_from(resource: Object, stored: Status) -> Status:
    """Returns the stored status if it was written for this resource, and else what a backup has kept of the run."""
    if stored.phase and _was_written_for(resource, stored):
        return stored
    record = _read_record(resource)
    recorded = record.status if record and record.fingerprint == _fingerprint(resource) else None
    # A backup tool may write the old status a moment after the resource. Unless the run had ended, that is the newer.
    earlier = stored if stored.phase and not (recorded and recorded.final) else recorded
    if earlier is None or not _names_a_plain_directory(earlier):
        return Status()
    restored = earlier if earlier.final else _carried(earlier)
    return restored.model_copy(update={"resource_uid": uid_of(resource), "restore_time": created_at(resource)})


def restored_output(status: Status) -> Output | None:
    return status.output if status.restore_time else None


def record_to_store(resource: Object, status: Status) -> str | None:
    """Returns the annotation's new text, or None if it is recent enough. Progress alone is not worth a write."""
    if is_being_deleted(resource) or not (status.final or status.output):
        return None
    record = _read_record(resource)
    if record and _milestones(record.status) == _milestones(status):
        return None
    kept = status if status.final else _carried(status).model_copy(update={"phase": status.phase})
    return json.dumps(_Record(fingerprint=_fingerprint(resource), status=kept).manifest(), separators=(",", ":"))


def _milestones(status: Status) -> tuple[object, ...]:
    place = status.output and (status.output.path, list(status.checkpoints))
    return status.resource_uid, status.final, status.phase == Phase.SUSPENDED, place, max(status.attempts, 1)


def _carried(status: Status) -> Status:
    carried = {name: getattr(status, name) for name in _CARRIED_FIELDS}
    return Status(**carried | {"usage": status.usage and status.usage.model_copy(update={"held_since": None})})


def _was_written_for(resource: Object, status: Status) -> bool:
    if status.resource_uid:
        return status.resource_uid == uid_of(resource)
    # The first release wrote no UID, but its run directories end in a part of one.
    return status.output is None or status.output.path.endswith(uid_of(resource)[:8])


def _names_a_plain_directory(status: Status) -> bool:
    """A user can write the annotation, and the path goes into the Job."""
    return status.output is None or bool(re.fullmatch(DNS_LABEL, status.output.path))


def _read_record(resource: Object) -> _Record | None:
    text = resource["metadata"].get("annotations", {}).get(RECORD_ANNOTATION)
    try:
        return _Record.model_validate_json(text) if text else None
    except ValidationError:
        return None


def _fingerprint(resource: Object) -> str:
    """Hashes the name and the fixed part of the spec. Defaults are left out, since a later release may add some."""
    try:
        spec = parse_resource(resource).spec.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    except InputError:
        spec = resource["spec"]
    fixed = {name: value for name, value in spec.items() if name not in MUTABLE_FIELDS}
    return hashlib.sha256(json.dumps([resource["metadata"]["name"], fixed], sort_keys=True).encode()).hexdigest()[:32]
