"""The constants that the quantised rows' declarations and their forms in PyTorch share."""

# Of the requantised convolution: its output's scale over those of its operands, and zero point.
SCALE, ZERO_POINT = 2.0**-12, 128
GROUP = 128  # int4 weights that share a scale
