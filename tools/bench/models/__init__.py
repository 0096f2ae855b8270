"""Time whole models beside ONNX Runtime and PyTorch: `python -m opkiln.tools.bench.models`."""
