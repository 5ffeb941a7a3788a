"""One of two ranks for `test_distributed.py`. It obeys a line at a time, and answers each with one."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from tensorpack_rs.torch import StorageReader, StorageWriter


def main(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    whole = {f"layer{number}": torch.rand(2048, 2048) for number in range(60)}
    truth, targets = (
        {
            cut: {
                name: distribute_tensor(tensor, mesh, [Shard(axis)], src_data_rank=None).clone()
                for name, tensor in whole.items()
            }
            for axis, cut in enumerate(["rows", "columns"])
        }
        for _ in range(2)
    )
    del whole
    for line in sys.stdin:
        match line.rstrip("\n").split("\t"):
            case ["save", "ours", path, sync]:
                dcp.save(truth["rows"], storage_writer=StorageWriter(path, durable=sync == "True"))
            case ["save", lane, path, sync]:
                writer = dcp.FileSystemWriter(path, sync_files=sync == "True", thread_count=int(lane[-1]))
                dcp.save(truth["rows"], storage_writer=writer)
            case ["load", lane, path, cut]:
                dcp.load(
                    targets[cut],
                    storage_reader=(StorageReader if lane == "ours" else dcp.FileSystemReader)(path),
                )
            case ["check", cut]:
                for name, tensor in targets[cut].items():
                    assert torch.equal(tensor.to_local(), truth[cut][name].to_local())
                    tensor.zero_()
            case other:
                raise ValueError(other)
        print("done", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
