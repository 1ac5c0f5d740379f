"""The end of a rank's process."""

import os
import sys

import torch.distributed as dist


def end_rank():
    """End a rank that has passed, without shutting the interpreter down.

    One of gloo's threads may still be freeing a tensor. That takes the GIL, which aborts a process
    that is shutting down (pytorch/pytorch#190489).
    """
    dist.barrier()
    dist.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)
