import pytest

from mpstrain.api.errors import InputError
from mpstrain.cuda import visibility
from mpstrain.cuda.nvml import Gpu, canonical_uuid, display_uuid

A, B = Gpu("A0" * 16, "same"), Gpu("A0" * 4 + "00" * 12, "same")


def test_every_spelling_of_a_uuid_is_the_same_gpu():
    spellings = display_uuid(B.uuid), display_uuid(B.uuid)[4:], bytes.fromhex(B.uuid)
    assert {canonical_uuid(spelling) for spelling in spellings} == {B.uuid}


@pytest.mark.parametrize(
    ("variable", "seen"),
    [
        (None, [A, B]),
        ("", []),
        ("1,0", [B, A]),
        ("1,7,0", [B]),
        ("0,-1,1", [A]),
        (display_uuid(B.uuid), [B]),
        ("GPU-a0a0a0a0-0", [B]),
        ("GPU-a0a0", []),
    ],
)
def test_the_variable_is_read_as_the_driver_reads_it(variable, seen):
    assert visibility.visible([A, B], {} if variable is None else {"CUDA_VISIBLE_DEVICES": variable}) == seen


def test_an_ordinal_among_unlike_gpus_needs_the_bus_order():
    unlike = [A, Gpu(B.uuid, "faster")]
    with pytest.raises(InputError, match="PCI_BUS_ID"):
        visibility.resolve(unlike, 1, {})
    assert visibility.resolve(unlike, 1, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}) == unlike[1]
