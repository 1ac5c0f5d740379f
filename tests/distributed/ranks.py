"""What each rank runs: `ranks.py FOLDER` under torchrun, or with RANK and WORLD_SIZE set.

Every rank goes through all cases and saves what it got in FOLDER/<rank>.pt.
"""

import functools
import os
import sys
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from support.gloo import end_rank
from torch.utils.checkpoint import checkpoint

import longattn
import longattn.distributed
from longattn import Window

BATCH, HEADS, SIZE, VALUE_SIZE = 2, 4, 8, 5


@dataclass(frozen=True)
class Case:
    pattern: Window
    shards: tuple[int, ...] = (37, 20, 45)  # Two ranks use the first two.
    key_heads: int = HEADS
    masked: bool = False
    sinks: bool = False
    bias: object = None  # Makes one from a (HEADS, 9) tensor.
    dtype: torch.dtype = torch.float32
    frozen: tuple[str, ...] = ()
    options: dict = field(default_factory=dict)
    wrap: object = None


def checkpointed(function):
    return functools.partial(checkpoint, function, use_reentrant=False)


CASES = {
    "uneven": Case(Window(5, 3)),
    "own key only": Case(Window(0, 0)),
    "causal": Case(Window(9, 0)),
    "wider than a shard": Case(Window(30, 41), shards=(9, 4, 50)),
    "unbounded": Case(Window(None, None)),
    "unbounded causal": Case(Window(None, 0, dilation=2)),
    "dilated": Case(Window(4, 2, dilation=3)),
    "dilation past a shard": Case(Window(2, 2, dilation=11), shards=(25, 3, 30)),
    "dilation per head": Case(Window(3, 4, dilation=(1, 5, 5, 2)), masked=True),
    "grouped heads": Case(Window(6, 2, dilation=(1, 3, 2, 1)), key_heads=2),
    "key mask": Case(Window(7, 7), masked=True),
    "first empty": Case(Window(4, 4), shards=(0, 20, 11), masked=True),
    "second empty": Case(Window(4, 4), shards=(13, 0, 11), sinks=True),
    "all empty": Case(Window(4, 4), shards=(0, 0, 0)),
    "options": Case(Window(8, 1), sinks=True, options={"scale": 0.7, "softcap": 2.0}),
    "alibi": Case(Window(8, 3, 2), bias=lambda table: longattn.Alibi(table[:, 0].abs() / 4)),
    "relative bias": Case(Window(None, 7), bias=lambda table: longattn.RelativeBias(table, 5)),
    "bfloat16": Case(Window(8, 8), dtype=torch.bfloat16),
    "frozen key": Case(Window(8, 8), frozen=("key",)),
    "checkpointed": Case(Window(4, 4), shards=(13, 0, 11), wrap=checkpointed),
    "compiled": Case(Window(4, 4), wrap=lambda function: torch.compile(function, backend="eager")),
    "short": Case(Window(6, 2, dilation=(1, 1, 1, 4)), shards=(40, 40, 40)),
    "long": Case(Window(6, 2, dilation=(1, 1, 1, 4)), shards=(400, 400, 400)),
}

#: What the last rank does differently: replaced arguments, and words of everyone's error.
MISTAKES = {
    "window": (lambda a: {"pattern": Window(5, 4)}, "(5, 3, (1,)) on rank 0 and (5, 4, (1,))"),
    "dilation": (lambda a: {"pattern": Window(5, 3, 2)}, "dilation"),
    "scale": (lambda a: {"scale": 0.5}, "scale None on rank 0 and 0.5"),
    "softcap": (lambda a: {"softcap": 3.0}, "softcap"),
    "sinks": (lambda a: {"sinks": torch.zeros(HEADS)}, "sinks"),
    "mask on one": (lambda a: {"key_mask": a["key"][:, 0, :, 0] > 0}, "key_mask"),
    "batch": (lambda a: {n: a[n][:1] for n in ("query", "key", "value")}, "batch"),
    "value size": (lambda a: {"value": a["value"][..., :2]}, "value (batch, heads, size)"),
    "dtype": (lambda a: {n: a[n].half() for n in ("query", "key", "value")}, "float16"),
    "requires_grad": (lambda a: {"key": a["key"].detach()}, "key requires_grad"),
    "not a tensor": (lambda a: {"query": None}, "query"),
    "three axes": (lambda a: {"key": a["key"][0]}, "key"),
    "short value": (lambda a: {"value": a["value"][:, :, 1:]}, "value"),
    "short query": (lambda a: {"query": a["query"][:, :, 1:]}, "as many queries as keys"),
    "bad mask": (lambda a: {"key_mask": torch.ones(BATCH, 1, dtype=torch.bool)}, "key_mask"),
    "signed mask": (
        lambda a: {"key_mask": torch.arange(a["key"].shape[2]).eq(0).expand(BATCH, -1) * -1},
        "only 0 and 1",
    ),
    "bias on one": (lambda a: {"bias": longattn.Alibi(torch.ones(HEADS))}, "bias None on rank 0"),
    "tensor bias": (lambda a: {"bias": torch.zeros(1)}, "got a tensor"),
    "ranges": (lambda a: {"pattern": longattn.Ranges.first_and_window(1, 1, 5, 5)}, "got Ranges"),
    "not a window": (lambda a: {"pattern": "window"}, "takes a Window"),
}


def whole_inputs(case, length):
    """The same on every rank: attention's arguments, and the gradients of its two results."""
    torch.manual_seed(0)

    def random(heads, size):
        return torch.randn(BATCH, length, heads, size).transpose(1, 2).to(case.dtype)

    arguments = {
        "query": random(HEADS, SIZE),
        "key": random(case.key_heads, SIZE),
        "value": random(case.key_heads, VALUE_SIZE),
    }
    if case.masked:
        arguments["key_mask"] = real = torch.rand(BATCH, length) > 0.3
        for name in ("key", "value"):
            arguments[name].masked_fill_(~real[:, None, :, None], torch.nan)
    if case.sinks:
        arguments["sinks"] = torch.randn(HEADS)
    if case.bias:
        arguments["bias"] = torch.randn(HEADS, 9)
    return arguments, (random(HEADS, VALUE_SIZE), torch.randn(BATCH, HEADS, length))


def differentiate(attention, case, arguments, seeds):
    """Return the output, the log-sum-exp and the inputs' gradients, by name."""
    leaves = {
        name: tensor.detach().requires_grad_()
        for name, tensor in arguments.items()
        if tensor.is_floating_point() and name not in case.frozen
    }
    arguments = arguments | leaves | case.options
    tensors = [arguments.pop(name) for name in ("query", "key", "value")]
    arguments |= {"bias": case.bias(arguments["bias"])} if case.bias else {}
    out, lse = attention(*tensors, case.pattern, return_lse=True, **arguments)
    torch.autograd.backward((out, lse), seeds)
    return {"out": out.detach(), "lse": lse.detach()} | {n: x.grad for n, x in leaves.items()}


def shard_inputs(case, group=None):
    shards, rank = case.shards[: dist.get_world_size(group)], dist.get_rank(group)
    arguments, seeds = whole_inputs(case, sum(shards))
    for name, axis in (("query", 2), ("key", 2), ("value", 2), ("key_mask", 1)):
        if name in arguments:
            arguments[name] = arguments[name].split(shards, axis)[rank]
    return arguments, [seed.split(shards, 2)[rank] for seed in seeds]


def run_case(case, group=None):
    """Return this rank's results, and the bytes that it sent to single ranks."""
    attention = functools.partial(longattn.distributed.attention, group=group)
    attention = case.wrap(attention) if case.wrap else attention
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as spy:
        results = differentiate(attention, case, *shard_inputs(case, group))
    operations = [operation for call in spy.call_args_list for operation in call.args[0]]
    return results, sum(each.tensor.nbytes for each in operations if each.op is dist.isend)


def error_of(**arguments):
    try:
        longattn.distributed.attention(**arguments)
    except (ValueError, TypeError) as error:
        return str(error)
    return "no error"


def run_mistake(change):
    arguments, _ = shard_inputs(CASES["uneven"])
    arguments = {name: tensor.requires_grad_() for name, tensor in arguments.items()}
    arguments["pattern"] = CASES["uneven"].pattern
    if dist.get_rank() == dist.get_world_size() - 1:
        arguments |= change(arguments)
    return error_of(**arguments)


def run_without_first_rank():
    case, group = CASES["uneven"], dist.new_group(range(1, dist.get_world_size()))
    if dist.get_rank() == 0:
        return error_of(**shard_inputs(case)[0], pattern=case.pattern, group=group)
    return run_case(case, group)[0]


def main(folder):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = "env://" if dist.is_torchelastic_launched() else (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=size, rank=rank)
    # Mistakes come first, so the cases also show that the group survives them.
    report = {"mistakes": {name: run_mistake(change) for name, (change, _) in MISTAKES.items()}}
    report["cases"] = {name: run_case(case) for name, case in CASES.items()}
    report["subgroup"] = run_without_first_rank()
    torch.save(report, folder / f"{rank}.pt")
    end_rank()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
