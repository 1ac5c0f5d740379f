"""What matters only on a GPU: repeatability, waits, streams, graphs and several devices."""

import pytest
import torch
from support.steps import CASES, Workload, assert_same_bits, seeded_step

import longattn

LENGTH, SIMULATED_LENGTH = 3000, 150
_ABOUT_100_MS = 200_000_000  # In GPU clock cycles.


@pytest.fixture(params=CASES, ids=str)
def workload(request, device):
    """It has run once, so its pattern is on the device and its kernels are loaded."""
    workload = Workload(*request.param, device, LENGTH if device == "cuda" else SIMULATED_LENGTH)
    workload.step()
    torch.cuda.synchronize()
    return workload


def test_every_run_gives_the_same_bits(workload, device):
    expected = seeded_step(workload)
    for _ in range(20 if device == "cuda" else 2):  # The simulator has three schedules.
        assert_same_bits(seeded_step(workload), expected)


def test_a_side_stream_orders_the_kernels(workload):
    """The inputs arrive late on that stream, so a launch on any other would read NaN."""
    expected, saved = seeded_step(workload), [x.clone() for x in workload.inputs]
    for tensor in workload.inputs:
        tensor.fill_(torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(_ABOUT_100_MS)
        for tensor, values in zip(workload.inputs, saved, strict=True):
            tensor.copy_(values)
        results = seeded_step(workload)
    torch.cuda.synchronize()
    assert_same_bits(results, expected)


def test_no_call_synchronises(workload, no_waiting):
    with no_waiting():
        workload.step()


@pytest.mark.parametrize("wait", ["x.sum().item()", "x.cpu()", "x[x > 0]", "x.new_tensor([1])"])
def test_a_wait_would_be_noticed(wait, device, no_waiting):
    x = torch.ones(3, device=device)
    with no_waiting(), pytest.raises(RuntimeError, match="synchronizing"):
        eval(wait, {"x": x})


def test_a_tensor_on_the_host_would_be_noticed(device):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3, device=device) + torch.ones(3)


@pytest.mark.parametrize("more_steps", [0, 2])  # It captures the noting of launches, or a replay.
def test_a_captured_graph_follows_its_inputs(more_steps, workload):
    for _ in range(more_steps):
        workload.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = workload.step()
    for seed in (1, 2):
        workload.refill(seed)
        torch.manual_seed(1)
        graph.replay()
        assert_same_bits(results, seeded_step(workload))


def test_the_tensors_device_need_not_be_the_current_one(device):
    last = torch.device(device, torch.cuda.device_count() - 1)
    with torch.cuda.device(0):
        expected = Workload("window", torch.bfloat16, device, LENGTH).step()
        there = Workload("window", torch.bfloat16, last, LENGTH)
        steps = [there.step() for _ in range(4)]  # The last is a replay.
        assert torch.cuda.current_device() == 0
    for results in steps:
        assert_same_bits([x.cpu() for x in results], [x.cpu() for x in expected])


def test_more_batch_items_than_a_grid_has_rows(device):
    value = torch.randn(70_000, 1, 3, 8, device=device, dtype=torch.float16)
    assert torch.equal(longattn.attention(value, value, value, longattn.Window(0, 0)), value)
