"""Large cases with a batch of one, for the emulator and for bundles."""

import math

from opkiln.tools.harness.cases import SHIPPED, Case

REMARK = " (batch cut to 1)"

_MOST_ELEMENTS = 1 << 20


def cut_down(case: Case) -> Case:
    """A shipped case whose inputs are large and share a batch, under a name that says so."""
    batches = {shape[0] if shape else None for shape in case.shapes}
    is_large = sum(map(math.prod, case.shapes)) > _MOST_ELEMENTS
    if case.file.parent != SHIPPED or not is_large or len(batches) > 1 or case.build_shapes:
        return case
    shapes = [[1, *shape[1:]] for shape in case.shapes]
    return case.model_copy(update={"name": f"{case.name}{REMARK}", "shapes": shapes})
