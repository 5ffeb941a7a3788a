"""Reads every tensor of a checkpoint, and writes them out again as safetensors.

python examples/read_checkpoint.py PATH
"""

import sys
import tempfile
from pathlib import Path

import tensorpack_rs as tp

tensors = tp.load(sys.argv[1])
numbers = {name: array for name, array in tensors.items() if array.dtype != object}
for name, array in numbers.items():
    print(f"{name}: {array.dtype} {array.shape}, starting {array.reshape(-1)[:3]}")

with tempfile.TemporaryDirectory() as folder:
    tp.save(Path(folder, "model.safetensors"), numbers)
    print(
        f"wrote {len(tp.load(Path(folder, 'model.safetensors')))} tensors as safetensors and read them back"
    )
