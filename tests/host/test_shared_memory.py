import os

from mpstrain.host import shared_memory


def test_memory_is_shared_on_a_python_that_lacks_memfd_create_as_condas_does(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    descriptor = shared_memory.create()
    shared_memory.attach(descriptor, 4)[:] = b"seen"
    assert (shared_memory.attach(descriptor, 4)[:], os.get_inheritable(descriptor)) == (b"seen", False)
    os.close(descriptor)
