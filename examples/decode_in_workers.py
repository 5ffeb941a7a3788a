"""Decodes records in DataLoader workers, in the order of a Loader, and resumes in mid-epoch.

python examples/decode_in_workers.py
"""

import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

import tensorpack_rs as tp

FEATURES = {"image": tp.Feature("bytes", ()), "label": tp.Feature("int64", ())}


def decode(batch: dict[str, np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
    """Runs in a worker, which has read the batch itself. A real one would decode JPEG here."""
    images = [np.frombuffer(zlib.decompress(image), np.uint8).reshape(32, 32, 3) for image in batch["image"]]
    return torch.from_numpy(np.stack(images)), torch.from_numpy(batch["label"])


def pipeline(path: Path) -> tuple[tp.Loader, DataLoader]:
    records = tp.TFRecords(path, FEATURES)
    loader = tp.Loader(records, 20, shuffle=True)
    return loader, DataLoader(
        records, sampler=loader.sampler(), batch_size=None, collate_fn=decode, num_workers=2
    )


def main(path: Path) -> None:
    with tp.TFRecordWriter(path) as writer:
        for label in range(200):
            writer.write({"image": zlib.compress(bytes([label]) * 3072), "label": label})

    seen = []
    loader, batches = pipeline(path)
    for consumed, (_, labels) in enumerate(batches, start=1):
        seen += labels.tolist()
        if consumed == 3:
            break
    # The DataLoader has asked for more batches than it has handed out, so say how many were used.
    state = loader.state_dict(consumed=consumed)

    loader, batches = pipeline(path)
    loader.load_state_dict(state)
    for images, labels in batches:
        assert (images[:, 0, 0, 0] == labels).all()
        seen += labels.tolist()
    print(f"{len(seen)} records, {len(set(seen))} of them different")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "images.tfrecord"))
