import dataclasses

import pytest

from opkiln.targets.cpu import processor


@pytest.fixture(
    params=[(32, 16), (64, 32), (16, 32)], ids=["like AVX2", "like AVX-512", "like NEON"]
)
def any_machine(request, monkeypatch):
    """Plans for each register file, run here: LLVM splits or widens their vectors."""
    here, (vector_bytes, registers) = processor.this_processor(), request.param
    machine = dataclasses.replace(
        here.machine, vector_bytes=vector_bytes, vector_registers=registers
    )
    monkeypatch.setattr(
        processor, "_this_processor", lambda threads: dataclasses.replace(here, machine=machine)
    )
