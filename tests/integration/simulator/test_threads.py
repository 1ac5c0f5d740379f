"""Grids, warps, barriers, atomics and the spaces of memory, in programs that are right."""

import pytest
import torch
from simulated import programs

from longattn.compiler import simulator

SOURCE = """
#define ALL 0xFFFFFFFF
KERNEL places(int* out) {
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  int* mine = out + 2 * (block * blockDim.x * blockDim.y * blockDim.z + thread);
  mine[0] = block, mine[1] = thread + __syncthreads_count(thread % 3 == 0) * 1000;
}
KERNEL across(int* x, int* out) {
  int lane = threadIdx.x, a = x[lane];
  unsigned half = lane < 16 ? 0xFFFF : 0xFFFF0000;
  int results[] = {
      __shfl_up_sync(ALL, a, 3), __shfl_down_sync(ALL, a, 3, 8), __shfl_xor_sync(ALL, a, 5),
      __shfl_sync(ALL, a, 2, 4), (int)__ballot_sync(half, lane % 4 == 0),
      __any_sync(half, lane == 3), __all_sync(ALL, lane < 31), __reduce_add_sync(half, a),
      __reduce_min_sync(ALL, a)};
  for (int i = 0; i < 9; ++i) out[i * 32 + lane] = results[i];
}
KERNEL rejoin(int* x, int* out) {
  int sum = 0;
  for (int i = 0; i < x[threadIdx.x]; ++i) {
    sum += __builtin_expect(i == 5, 0) ? x[i] / (i + x[0]) : 1;
  }
  unsigned members = __activemask();
  for (int step = 16; step; step /= 2) sum += __shfl_down_sync(members, sum, step);
  if (!threadIdx.x) *out = sum;
}
KERNEL atomics(int* x, int* counts, float* sum, __half* half, unsigned long long* most) {
  __shared__ int bins[4];
  int value = x[blockIdx.x * blockDim.x + threadIdx.x];
  if (threadIdx.x < 4) bins[threadIdx.x] = 0;
  __syncthreads();
  atomicAdd(bins + value % 4, 1), atomicAdd(sum, value), atomicAdd(half, __half(1));
  for (unsigned long long seen = 0, old; seen < value; seen = old) {
    if ((old = atomicCAS(most, seen, value)) == seen) break;
  }
  __syncthreads();
  if (threadIdx.x < 4) atomicAdd(counts + threadIdx.x, bins[threadIdx.x]);
}
__constant__ short squares[8] = {0, 1, 4, 9, 16, 25, 36, -49};
__device__ __noinline__ int pick(const int* from, int at) { return at < 0 ? -1 : from[at]; }
KERNEL spaces(int* x, int* out) {
  __shared__ int staged[32];
  int own[8], lane = threadIdx.x;
  for (int i = 0; i < 8; ++i) own[i] = lane * squares[(i + lane) % 8];
  staged[lane] = 2 * x[lane];
  __syncwarp();
  int* from = lane % 3 == 0 ? x : lane % 3 == 1 ? staged : own;
  out[lane] = pick(from, x[lane] % 8) + pick(own, 7 - lane);
}
KERNEL bytes(char* out) {
  extern __shared__ char staged[];
  staged[threadIdx.x] = threadIdx.x;
  __syncthreads();
  out[threadIdx.x] = staged[63 - threadIdx.x];
}
KERNEL hand_over(int* out) {
  __shared__ int staged[32];
  if (threadIdx.x < 32) {
    staged[threadIdx.x] = 7 * threadIdx.x;
    asm volatile("bar.arrive 1, 64;" ::: "memory");
  } else if (threadIdx.x < 64) {
    asm volatile("bar.sync 1, 64;" ::: "memory");
    out[threadIdx.x - 32] = staged[63 - threadIdx.x];
  }
}
KERNEL strided(float* x, float* out, int stride) {
  __shared__ float staged[1024];
  staged[threadIdx.x * stride] = x[threadIdx.x] + x[32];
  __syncwarp();
  out[blockIdx.x * 32 + threadIdx.x] = staged[(threadIdx.x ^ 1) * stride];
}
KERNEL unknown(int* x) { x[0] = __match_any_sync(ALL, x[1]); }
"""
LANES = torch.arange(32)


@pytest.fixture(scope="module")
def module():
    return programs.compiled(SOURCE)


@pytest.fixture(params=simulator.SCHEDULES)
def run(request, module):
    return lambda *x, **options: programs.launch(module, *x, schedule=request.param, **options)


@pytest.fixture
def x():
    return torch.randint(1, 20, (96,), generator=torch.Generator().manual_seed(0)).int()


def test_three_axes_and_a_last_warp_that_is_not_whole(run):
    out = torch.empty(24, 70, 2, dtype=torch.int32)
    run("places", out, grid=(2, 3, 4), block=(5, 7, 2), outputs=[0])
    assert (out[..., 0] == torch.arange(24)[:, None]).all()
    assert (out[..., 1] == torch.arange(70) + 24_000).all()


def test_shuffles_votes_and_reductions(run, x):
    x, out = x[:32], torch.empty(9, 32, dtype=torch.int32)
    run("across", x, out)
    assert out.tolist() == [
        x[torch.where(LANES >= 3, LANES - 3, LANES)].tolist(),
        x[torch.where(LANES % 8 < 5, LANES + 3, LANES)].tolist(),
        x[LANES ^ 5].tolist(),
        x[LANES // 4 * 4 + 2].tolist(),
        [0x1111] * 16 + [0x11110000] * 16,
        [1] * 16 + [0] * 16,
        [0] * 32,
        x.view(2, 16).sum(1).repeat_interleave(16).tolist(),
        [x.min().item()] * 32,
    ]


def test_lanes_rejoin_before_they_ask_which_are_active(run, x):
    out = torch.empty(1, dtype=torch.int32)
    run("rejoin", x, out)
    assert out == x[:32].sum() + (x[:32] > 5).sum() * (x[5] // (5 + x[0]) - 1)


def test_atomics_do_not_race(run, x):
    counts, total = torch.zeros(4, dtype=torch.int32), torch.zeros(1)
    half, most = torch.zeros(1, dtype=torch.float16), torch.zeros(1, dtype=torch.int64)
    run("atomics", x, counts, total, half, most, grid=[2], block=[48])
    assert counts.tolist() == (x % 4).bincount().tolist()
    assert (total, half, most) == (x.sum(), 96, x.max())


def test_calls_and_generic_addresses_of_every_space(run, x):
    out = torch.empty(32, dtype=torch.int32)
    run("spaces", x, out)
    squares = torch.tensor([0, 1, 4, 9, 16, 25, 36, -49])
    for lane, index in enumerate(x[:32] % 8):
        own = lane * squares.roll(-lane)
        assert out[lane] == (x, 2 * x, own)[lane % 3][index] + (own[7 - lane] if lane < 8 else -1)


def test_neighbouring_bytes_do_not_race(run):
    out = torch.empty(64, dtype=torch.int8)
    run("bytes", out, block=[64], shared=64)
    assert out.tolist() == list(range(63, -1, -1))


def test_a_named_barrier_orders_the_warps_that_it_counts(run):
    out = torch.empty(32, dtype=torch.int32)
    run("hand_over", out, block=[96])
    assert out.tolist() == (7 * LANES.flip(0)).tolist()


@pytest.mark.parametrize(("stride", "ways"), [(1, 1), (2, 2), (8, 8), (31, 1), (32, 32)])
def test_counts_bank_conflicts_bytes_and_blocks(stride, ways, module):
    arguments = torch.zeros(33), torch.empty(96), stride
    launch = programs.launch(module, "strided", *arguments, grid=[3], count=True)
    assert (launch.shared_passes, launch.bank_conflicts) == (6 * ways, 6 * (ways - 1))
    assert (launch.blocks, launch.bytes_read, launch.bytes_written) == (3, 3 * 33 * 4, 3 * 32 * 4)
    assert launch.instructions == 3 * len(module.program("strided").statements)
    assert f"{6 * (ways - 1)} bank conflicts" in str(launch)


def test_an_unknown_instruction_is_named(module, x):
    with pytest.raises(simulator.Unsupported, match=r"instruction match\.any\S+ .* unknown uses"):
        programs.launch(module, "unknown", x)
