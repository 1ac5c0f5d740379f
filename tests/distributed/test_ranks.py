"""Real processes on loopback, against the result of one process."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from distributed import ranks
from distributed.ranks import CASES, MISTAKES
from support.children import run_python

import longattn
import longattn.distributed

VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def start_with_torchrun(folder, size):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [f"--nproc-per-node={size}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    run_python("-m", "torch.distributed.run", *options, ranks.__file__, folder, **VARIABLES)


def start_directly(folder, size):
    def start(rank):
        run_python(ranks.__file__, folder, RANK=str(rank), WORLD_SIZE=str(size), **VARIABLES)

    with ThreadPoolExecutor(size) as pool:
        list(pool.map(start, range(size)))


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    reports = {}
    for size, start in ((2, start_with_torchrun), (3, start_directly)):
        folder = tmp_path_factory.mktemp("ranks")
        start(folder, size)
        reports[size] = [torch.load(folder / f"{rank}.pt") for rank in range(size)]
    return reports


@pytest.fixture(params=[2, 3], ids=["2 ranks", "3 ranks"])
def reports(request, launches):
    return launches[request.param]


def assert_matches_one_process(case, results):
    inputs = ranks.whole_inputs(case, sum(case.shards[: len(results)]))
    expected = ranks.differentiate(longattn.attention, case, *inputs)
    tolerance = 1e-5 if case.dtype == torch.float32 else 2 * torch.finfo(case.dtype).eps
    for name, wanted in expected.items():
        parts = [result[name] for result in results]
        got = sum(parts) if name in ("sinks", "bias") else torch.cat(parts, dim=2)
        torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients_match_one_process(reports, name):
    assert_matches_one_process(CASES[name], [report["cases"][name][0] for report in reports])


def test_a_subgroup_works_and_refuses_an_outsider(reports):
    outsider, *members = (report["subgroup"] for report in reports)
    assert "that this rank belongs to" in outsider
    assert_matches_one_process(CASES["uneven"], members)


@pytest.mark.parametrize("name", ["short", "long"])
def test_ranks_send_only_what_each_head_reaches(reports, name):
    pattern = CASES[name].pattern
    # Across a border a rank sends the rows that it lends, and the gradients of those it borrows.
    rows = (pattern.left + pattern.right) * sum(pattern.dilation)
    per_border = rows * ranks.BATCH * (ranks.SIZE + ranks.VALUE_SIZE) * 4
    borders = [1, 1] if len(reports) == 2 else [1, 2, 1]
    assert [report["cases"][name][1] for report in reports] == [per_border * n for n in borders]


@pytest.mark.parametrize("name", MISTAKES)
def test_one_ranks_mistake_is_an_error_on_every_rank(reports, name):
    words = MISTAKES[name][1]
    for report in reports:
        assert words in report["mistakes"][name]
    assert f"rank {len(reports) - 1}" in reports[0]["mistakes"][name]


def test_without_a_process_group_the_error_says_how_to_make_one():
    with pytest.raises(ValueError, match="init_process_group"):
        longattn.distributed.attention(*torch.ones(3, 1, 1, 4, 4), longattn.Window(1, 1))
