"""Take MiniLM's published ONNX file to a C program that prints a sentence's embedding.

python examples/minilm.py "The kiln is hot."
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
import tokenizers

import opkiln

FILES = ["onnx/model.onnx", "tokenizer.json"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sentence", nargs="?", default="The kiln is hot.")
parser.add_argument("--folder", type=Path, help=f"one that has {FILES}, in place of a download")
arguments = parser.parse_args()
model, vocabulary = (
    str(arguments.folder / name)
    if arguments.folder
    else huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", name)
    for name in FILES
)

tokenizer = tokenizers.Tokenizer.from_file(vocabulary)
tokenizer.no_padding()
ids = np.array([tokenizer.encode(arguments.sentence).ids])
feeds = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
mean = onnxruntime.InferenceSession(model).run(None, feeds)[0][0].mean(0)
expected = mean / np.linalg.norm(mean)

with tempfile.TemporaryDirectory() as folder:
    # The same as `opkiln export model.onnx -o libminilm.a`. It serves any batch and length.
    opkiln.from_onnx(model).export(Path(folder, "libminilm.a"))
    source = Path(__file__).resolve().with_suffix(".c")
    flags = [f"-DWIDTH={len(expected)}", "-I.", "libminilm.a", "-lm", "-pthread"]
    subprocess.run(["cc", "-O2", "-o", "minilm", source, *flags], cwd=folder, check=True)
    printed = subprocess.check_output([Path(folder, "minilm"), *map(str, ids[0])], text=True)

embedding = np.array(printed.split(), float)
print(f"the C program prints {len(embedding)} numbers, which begin {embedding[:4]}")
print(f"they differ from ONNX Runtime's by at most {np.abs(embedding - expected).max():.1e}")
