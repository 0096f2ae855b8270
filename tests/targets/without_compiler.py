"""The start of a script in which none of the compiler's packages can be imported."""

BLOCK = """
import sys

for name in ("tvm", "tvm_ffi", "ml_dtypes", "platformdirs", "pydantic", "rich", "typer"):
    sys.modules[name] = None

import numpy as np

import opkiln
"""
