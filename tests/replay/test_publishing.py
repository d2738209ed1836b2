"""When each side of the ingress may see a slot. The longer tests of the queue hang on a fault here, and say nothing."""

from mpstrain.replay.ingress import Ingress

SHAPE = (1, 2, 3)


def test_a_chunk_is_published_only_once_it_is_written_and_released_only_once_it_is_read():
    ingress = Ingress(memoryview(bytearray(Ingress.size(SHAPE))), SHAPE)
    with ingress.writing():
        assert ingress.occupancy == 0
    assert ingress.occupancy == 1
    with ingress.reading():
        assert ingress.occupancy == 1
    assert ingress.occupancy == 0
