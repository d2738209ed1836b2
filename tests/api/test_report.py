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
