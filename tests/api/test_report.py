from hypothesis import given
from hypothesis import strategies as st

from mpstrain.api.report import REPORT_BYTES, Failure, Report, encode
from tests.operator.world import full_report

LONG = st.text(max_size=6).map(lambda text: text * 1000)


@given(LONG, LONG, st.lists(LONG, max_size=5))
def test_a_report_fits_its_limit_and_keeps_its_evidence(message, pipe, errors):
    whole = full_report("a" * 36)
    report = whole.model_copy(
        update={
            "warnings": errors,
            "measures": {f"measure {index} {pipe[:30]}": 1 / 3 for index in range(40)},
            "error": Failure(reason="CollectorFailed", message=message),
            "cuda_process_sharing": whole.cuda_process_sharing.model_copy(update={"control_pipe": pipe}),
            "shutdown": whole.shutdown.model_copy(update={"cleanup_errors": errors}),
        }
    )
    data = encode(report)
    back = Report.model_validate_json(data)
    assert len(data) <= REPORT_BYTES < 2048
    assert (back.id, back.policy_sha256, back.replay_ingress) == (whole.id, whole.policy_sha256, whole.replay_ingress)
    assert back.cuda_process_sharing.checks == whole.cuda_process_sharing.checks
    assert bool(back.shutdown.cleanup_errors) == bool(errors)
    plain = Report.model_validate_json(encode(report.model_copy(update={"warnings": None, "measures": None})))
    assert back.error == plain.error, "warnings and measures take no room from the error"


def test_a_completed_run_has_room_for_a_robots_measures_and_its_latest_warnings():
    measures = dict.fromkeys(("velocity_error", "yaw_rate_error", "slip", "stray_contact", "falls"), 0.123456)
    report = full_report("a" * 36, measures=measures, warnings=[f"{index} " * 500 for index in range(5)])
    back = Report.model_validate_json(encode(report))
    assert (back.measures, [text[0] for text in back.warnings]) == (dict.fromkeys(measures, 0.1235), ["2", "3", "4"])
