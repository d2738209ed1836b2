"""Lets a run outlive a backup and a restore, which give its resource a new UID and often drop its status.

The operator keeps a record of the status in an annotation, which every backup keeps and which the user's own file does
not have. So a restored resource goes on where it was, and the original file, applied again, starts afresh.

A user can write that annotation, so it proves nothing. It only says where the results are, and whether to train on.
Success and evidence come from the claim, through a Job that reads it.
"""

import hashlib
import json
import re

from pydantic import ValidationError

from mpstrain.api.errors import InputError, Reason
from mpstrain.api.spec import MUTABLE_FIELDS, RECORD_ANNOTATION, parse_resource
from mpstrain.api.status import ConditionType, Output, Phase, Status, Stored
from mpstrain_operator.objects import Object, created_at, is_being_deleted, uid_of

# A run takes these along. The rest is evidence, or GPU time that was billed before, or describes a Job and its pods.
_CARRIED_FIELDS = (
    "output",
    "progress",
    "members",
    "attempts",
    "start_time",
    "validation_time",
    "last_progress_time",
    "completion_time",
    "resource_uid",
)
_PROOFS = (ConditionType.MPS_DAEMON_READY, ConditionType.MPS_VALIDATED, ConditionType.REPLAY_INTACT)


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
    if earlier is None or not _names_its_own_directory(resource, earlier):
        return Status()
    if earlier.phase != Phase.FAILED and earlier.output is None:
        # A probe leaves nothing that could bear its success out, so it runs again.
        return Status()
    restored = _without_proof(earlier) if earlier.phase == Phase.FAILED else _carried(earlier)
    return restored.model_copy(update={"resource_uid": uid_of(resource), "restore_time": created_at(resource)})


def restored_output(status: Status) -> Output | None:
    return status.output if status.restore_time else None


def is_said_to_have_succeeded(status: Status) -> bool:
    """Returns whether a restored run waits for its claim to bear out its record."""
    return status.completion_time is not None and not status.final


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
    return Status(**{name: getattr(status, name) for name in _CARRIED_FIELDS})


def _without_proof(status: Status) -> Status:
    unproven = {"status": "Unknown", "reason": str(Reason.RESTORED), "message": "a record is no evidence"}
    conditions = [
        found.model_copy(update=unproven) if found.type in _PROOFS and found.status == "True" else found
        for found in status.conditions
        if (found.type, found.status) != (ConditionType.COMPLETE, "True")
    ]
    return status.model_copy(update={"conditions": conditions, "evidence": None, "usage": None})


def _was_written_for(resource: Object, status: Status) -> bool:
    if status.resource_uid:
        return status.resource_uid == uid_of(resource)
    # The first release wrote no UID, but its run directories end in a part of one.
    return status.output is None or status.output.path.endswith(uid_of(resource)[:8])


def _names_its_own_directory(resource: Object, status: Status) -> bool:
    pattern = f"{re.escape(resource['metadata']['name'])}-[0-9a-f]{{8}}"
    return status.output is None or bool(re.fullmatch(pattern, status.output.path))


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
