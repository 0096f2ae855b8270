"""A declaration as plain data, which another process can build without the code that made it.

The text is a JSON object. In format 1, `entries` lists expressions, tensors, variables' identities
and reducers, and a number in place of one is the position of an earlier entry:

    ["tensor", name, dtype, shape]      ["reducer", left, right, results, identity]
    ["token", name]                     [operation, dtype, operands, data]

`inputs`, `outputs`, `guards`, `constants` and `stages` refer to those. `gradients` has each defvjp,
as stages that read its `heads`. Format 2 lets stages form a recurrence.
"""

from opkiln.dsl.serialization.loading import loads
from opkiln.dsl.serialization.parsing import MAX_BYTES
from opkiln.dsl.serialization.saving import dumps

__all__ = ["MAX_BYTES", "dumps", "loads"]
