"""One rank of test_ddp.py: `python ddp_worker.py RANK FOLDER`."""

import datetime
import sys
from pathlib import Path
from unittest import mock

import torch
from support.gloo import end_rank
from torch import distributed

import longattn.hf
from longattn import runtime

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
distributed.init_process_group(
    "gloo", (folder / "store").as_uri(), datetime.timedelta(minutes=3), world_size=2, rank=rank
)
model, steps = torch.load(folder / "job.pt", weights_only=False)
# As with stock Longformer, a batch without a global token leaves the global projections unused.
parallel = torch.nn.parallel.DistributedDataParallel(
    longattn.hf.patch(model).train(), find_unused_parameters=True
)
optimizer = torch.optim.SGD(parallel.parameters(), lr=0.05)
with mock.patch.object(runtime, "kernel", wraps=runtime.kernel) as kernel:
    for batches in steps:
        optimizer.zero_grad()
        parallel(**batches[rank]).loss.backward()
        optimizer.step()
torch.save((model.state_dict(), kernel.call_count), folder / f"rank{rank}.pt")
end_rank()
