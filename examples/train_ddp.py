"""Data-parallel training that survives a kill, and resumes on another number of ranks.

    torchrun --standalone --nproc-per-node 2 examples/train_ddp.py run/ --die-at-step 35
    torchrun --standalone --nproc-per-node 3 examples/train_ddp.py run/

The first run is killed after its checkpoint of step 30. The second goes on from there, and reports
how often each record of the epoch went into the final model.
"""

import argparse
import os
import signal
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

import tensorpack_rs as tp
from tensorpack_rs.torch import StorageReader, StorageWriter

RECORDS = 2400
FEATURES = {"id": tp.Feature("int64", ()), "x": tp.Feature("float32", (8,)), "y": tp.Feature("float32", (1,))}


def write_data(path: Path) -> None:
    inputs = np.random.default_rng(0).normal(size=(RECORDS, 8))
    with tp.TFRecordWriter(path) as writer:
        for number, x in enumerate(inputs):
            writer.write({"id": number, "x": x, "y": x.sum()})


def remove_unfinished_saves(folder: Path) -> None:
    """A save is complete once it has an index. The shards of any other would block its retry."""
    for file in folder.glob("step-*.*"):
        if not file.with_suffix(".index").exists():
            file.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--die-at-step", type=int)
    arguments = parser.parse_args()
    folder, data = arguments.folder, arguments.folder / "train.tfrecord"

    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if rank == 0:
        remove_unfinished_saves(folder)
        if not data.exists():
            write_data(data)
    dist.barrier()

    loader = tp.Loader(tp.TFRecords(data, FEATURES), 16, shuffle=True, rank=rank, world_size=world_size)
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    step, seen = 0, torch.zeros(RECORDS, dtype=torch.int64)

    def state() -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {
            "model": weights,
            "optimizer": moments,
            "loader": loader.state_dict(),
            "step": step,
            "seen": seen,
        }

    if saves := sorted(folder.glob("step-*.index")):
        loaded = state()
        dcp.load(loaded, storage_reader=StorageReader(saves[-1]))
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
        loader.load_state_dict(loaded["loader"])
        step = loaded["step"]
        if rank == 0:
            print(f"resumed at step {step} on {world_size} ranks")

    for batch in loader:
        loss = torch.nn.functional.mse_loss(model(torch.from_numpy(batch["x"])), torch.from_numpy(batch["y"]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        used = torch.bincount(torch.from_numpy(batch["id"]), minlength=RECORDS)
        dist.all_reduce(used)
        seen += used
        step += 1
        if step % 10 == 0:
            dcp.save(state(), storage_writer=StorageWriter(folder / f"step-{step:06}"))
            if rank == 0:
                print(f"step {step}: loss {loss.item():.4f}", flush=True)
        if step == arguments.die_at_step:
            os.kill(os.getpid(), signal.SIGKILL)

    if rank == 0:
        once, never, again = (seen == 1).sum(), (seen == 0).sum(), (seen > 1).sum()
        print(f"records seen once: {once}, never: {never}, again as padding: {again}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
