"""DistributedDataParallel training of a patched model, in two processes on loopback."""

import copy
import subprocess
import sys
from pathlib import Path

import torch
import transformers as tf
from support import children, models

WORKER = Path(__file__).with_name("ddp_worker.py")
#: For each step, the number of global tokens on each rank.
GLOBAL_TOKENS = [(1, 3), (2, 0), (0, 0), (1, 1)]


def make_batch(global_tokens, seed):
    ids = models.tokens(2, 20 + seed, seed)
    is_global = (torch.arange(ids.shape[1]) < global_tokens).expand_as(ids)
    return {"input_ids": ids, "labels": ids, "global_attention_mask": is_global.long()}


def run_ranks(folder):
    environment = children.environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    commands = [[sys.executable, WORKER, str(rank), folder] for rank in range(2)]
    ranks = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(timeout=300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


def test_two_ranks_train_like_one_stock_process(tmp_path):
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    stock = models.build(models.configure("longformer", **no_dropout), head=tf.AutoModelForMaskedLM)
    steps = [
        [make_batch(count, 2 * step + rank) for rank, count in enumerate(counts)]
        for step, counts in enumerate(GLOBAL_TOKENS)
    ]
    torch.save((stock, steps), tmp_path / "job.pt")
    (first, first_launches), (second, second_launches) = run_ranks(tmp_path)

    start = copy.deepcopy(stock.state_dict())
    optimizer = torch.optim.SGD(stock.train().parameters(), lr=0.05)
    for batches in steps:
        optimizer.zero_grad()
        (sum(stock(**batch).loss for batch in batches) / 2).backward()
        optimizer.step()

    def change(state):
        return {name: state[name] - start[name] for name in start}

    assert first_launches and second_launches
    assert all(torch.equal(first[name], second[name]) for name in start)
    # A small change to a weight near 1 keeps fewer digits than its gradient had.
    models.assert_same(change(first), change(stock.state_dict()), tolerance=5e-4)
