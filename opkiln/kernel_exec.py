"""AKG's test harness, on opkiln: a script that uses these runs once its imports are changed."""

from opkiln.dsl.operators.backward import maxpool_grad, mean_ad
from opkiln.dsl.operators.normalization import softmax
from opkiln.dsl.operators.reductions import max as reduce_max
from opkiln.dsl.operators.reductions import mean
from opkiln.dsl.operators.reductions import min as reduce_min
from opkiln.dsl.operators.reductions import sum as sum_value
from opkiln.tools.akg.data import (
    cal_pad_shapes_by_strategy,
    compare_tensor,
    get_bytes,
    get_reduce_out_shape,
    get_rtol_atol,
    get_value,
    random_gaussian,
)
from opkiln.tools.akg.fractal import (
    BLOCK_IN,
    BLOCK_OUT,
    BLOCK_REDUCE,
    conv,
    conv_backprop_filter,
    conv_backprop_input,
    matmul,
)
from opkiln.tools.akg.launching import (
    create_code,
    gen_kernel_name,
    mod_launch,
    op_build,
    op_build_test,
    product_is_mini,
)
from opkiln.tools.akg.operators import (
    argmax,
    argmin,
    avgpool,
    avgpool_ad,
    avgpool_grad,
    batchmatmul,
    batchmatmul_bias,
    maxpool,
    maxpool_ad,
    maxpool_ad_all_max,
    maxpool_grad_with_argmax,
    maxpool_with_argmax,
    relu,
    relu_ad,
    softmax_ad,
)
from opkiln.tools.akg.shapes import tvm

# AKG has second forms of these, which differ only in how Ascend runs them.
old_maxpool = maxpool
softmax_ad_optimized = softmax_ad
conv_input_ad = conv_backprop_input
conv_filter_ad = conv_backprop_filter

__all__ = [
    "BLOCK_IN",
    "BLOCK_OUT",
    "BLOCK_REDUCE",
    "argmax",
    "argmin",
    "avgpool",
    "avgpool_ad",
    "avgpool_grad",
    "batchmatmul",
    "batchmatmul_bias",
    "cal_pad_shapes_by_strategy",
    "compare_tensor",
    "conv",
    "conv_backprop_filter",
    "conv_backprop_input",
    "conv_filter_ad",
    "conv_input_ad",
    "create_code",
    "gen_kernel_name",
    "get_bytes",
    "get_reduce_out_shape",
    "get_rtol_atol",
    "get_value",
    "matmul",
    "maxpool",
    "maxpool_ad",
    "maxpool_ad_all_max",
    "maxpool_grad",
    "maxpool_grad_with_argmax",
    "maxpool_with_argmax",
    "mean",
    "mean_ad",
    "mod_launch",
    "old_maxpool",
    "op_build",
    "op_build_test",
    "product_is_mini",
    "random_gaussian",
    "reduce_max",
    "reduce_min",
    "relu",
    "relu_ad",
    "softmax",
    "softmax_ad",
    "softmax_ad_optimized",
    "sum_value",
    "tvm",
]
