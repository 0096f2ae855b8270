"""The tolerance table: an element passes if it is within atol + rtol * |expected|."""

from typing import NamedTuple


class Row(NamedTuple):
    operators: tuple[str, ...]
    float32: tuple[float, float]  # rtol, and atol for results of about unit size
    reason: str


TABLE = (
    Row(
        ("max_pool", "max_pool_with_index", "adaptive_max_pool", "max", "min", "argmax", "argmin"),
        (0, 0),
        "an input is selected, and nothing is rounded",
    ),
    Row(("mean_ad",), (4e-7, 0), "one division, or a product with the reciprocal"),
    Row(("maxpool_grad",), (1e-6, 2e-6), "a cell adds the few windows that cover it"),
    Row(("avg_pool", "adaptive_avg_pool", "mean"), (2e-6, 2e-6), "a blocked sum and a division"),
    Row(("softmax",), (1e-5, 1e-12), "exp magnifies the rounding of its argument"),
    Row(("layer_norm",), (1e-5, 1e-5), "the mean cancels before the result is scaled"),
    Row(("conv", "matmul", "sum", "scatter"), (1e-5, 2e-5), "long sums whose terms cancel"),
)

# Half types compute in float32 and round once: one unit in the last place, or the least number.
_HALF_ROUNDING = {"float16": (2.0**-10, 2.0**-24), "bfloat16": (2.0**-7, 2.0**-126)}
# float64 is 2**29 times finer, less a margin for the reference's own rounding.
_FLOAT64_SCALE = 2.0**-26


def lookup(operator: str, dtype: str) -> tuple[float, float] | None:
    """Return (rtol, atol) for a built-in operator's result of `dtype`, if the table has it."""
    for rank in ("1d", "2d", "3d"):
        operator = operator.replace(rank, "")
    row = next((row for row in TABLE if operator in row.operators), None)
    if row is None:
        return None
    rtol, atol = row.float32
    if dtype == "float32":
        return rtol, atol
    if dtype == "float64":
        return rtol * _FLOAT64_SCALE, atol * _FLOAT64_SCALE
    if dtype in _HALF_ROUNDING and rtol:
        return rtol + _HALF_ROUNDING[dtype][0], atol + _HALF_ROUNDING[dtype][1]
    return 0.0, 0.0
