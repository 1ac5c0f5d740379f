// wgmma, which multiplies out of shared memory, and the bulk copies of tensors (TMA).
#pragma once
#include "barriers.h"
#include "matrices.h"
#include "transfers.h"

// Within each 8 rows of 128 bytes, the 16-byte pieces of a row trade places by the row's number.
INLINE u32 swizzled(u32 address, u32 width) {
  return width > 16 ? address ^ (address >> 7 & (width / 16 - 1)) << 4 : address;
}

static InFlight products[kMaxWarps];
// A digest of each warp's products and their right operands, which a group's four must share.
static u64 product_trails[kMaxWarps];

// Reads 8 lines, which are rows of a left operand or columns of a right one, of 16 elements each.
template <class T>
void read_lines(const Issue& x, u64 descriptor, u32 first, bool transposed, f32 (*lines)[16]) {
  auto field = [&](int bit) -> u32 { return (descriptor >> bit & 0x3FFF) << 4; };
  const u32 start = field(0), leading = field(16), stride = field(32),
            width = 256 >> (descriptor >> 62);
  if (width == 256 || descriptor >> 49 & 7) {
    fail("the simulator knows only wgmma descriptors with a swizzle and no base offset");
  }
  for (u32 piece = 0; piece < 16; ++piece) {
    // A piece is 8 elements of one line or, if transposed, one element of each line.
    const u32 line = first + (transposed ? 0 : piece / 2), k = transposed ? piece : piece % 2 * 8;
    const u32 offset =
        transposed ? 2 * line % width + 2 * line / width * leading + k % 8 * width + k / 8 * stride
                   : line / 8 * stride + line % 8 * width + 2 * k;
    const char* from = products[x.warp.index].begin(swizzled(start + offset, width), 16, false);
    for (int i = 0; i < 8; ++i)
      (transposed ? lines[i][k] : lines[piece / 2][k + i]) = element<T>(from, i);
  }
}

// m64nNk16, of which each of four warps does 16 rows. Operands: the sums; a, as four registers or
// a descriptor; b; whether to add to the sums; the signs of a and b; whether a, if it has a
// descriptor, and b are transposed.
template <class T, int N> void wgmma(const Issue& x) {
  constexpr int kLeft = N / 2;
  const bool in_registers = x.operand_count == kLeft + 9;
  const int right = kLeft + (in_registers ? 4 : 1);
  u64& trail = product_trails[x.warp.index];
  trail = (trail + launch.statement + 1) * 0x9E3779B97F4A7C15u + x.uniform<u64>(right);
  alignas(32) f32 a[16][16], columns[8][16];
  if (in_registers) read_left<T>(x, kLeft, a);
  for (int row = 0; row < 16 && !in_registers; row += 8) {
    read_lines<T>(x, x.uniform<u64>(kLeft), x.warp.index % 4 * 16 + row, x.uniform(right + 4),
                  a + row);
  }
  const f32 sign = x.uniform<s32>(right + 2) * x.uniform<s32>(right + 3);
  for (int tile = 0; tile < N / 8; ++tile) {
    read_lines<T>(x, x.uniform<u64>(right), 8 * tile, x.uniform(x.operand_count - 1), columns);
    Floats b[16];
    for (int i = 0; i < 16 * 8; ++i) b[i / 8][i % 8] = sign * columns[i % 8][i / 8];
    for (int i = 0; i < 4 && !x.uniform<pred>(right + 1); ++i) x.row(4 * tile + i) = {};
    multiply_add(x, 4 * tile, 4 * tile, a, b);
  }
}

static void wait_for_products(const Issue& x) {
  const int warp = x.warp.index;
  products[warp].wait(x.uniform(0), shared_reads[warp], stamp_of_agent(warp));
}

// What `tensor_map` in memory.py packs, innermost axis first. The driver's format is not public.
struct TensorMap {
  u64 address, strides[5];
  u32 shape[5], box[5], item_bytes, swizzle_bytes;
};

// Copies a box in pieces of 16 bytes, which `piece` finds in shared memory. Returns its bytes.
template <int kRank, bool kLoads, class Piece>
u32 copy_box(const Issue& x, int lane, int map_operand, u32 corner, Piece piece) {
  TensorMap map;
  memcpy(&map, reach<Space::generic>(x.address(map_operand, lane), 64, reading()), sizeof map);
  check_alignment(corner, 128);
  u32 bytes = map.item_bytes;
  for (int axis = 0; axis < kRank; ++axis) bytes *= map.box[axis];
  char* near = nullptr;
  for (u32 offset = 0; offset < bytes; offset += map.item_bytes, near += map.item_bytes) {
    if (offset % 16 == 0) near = piece(swizzled(corner + offset, map.swizzle_bytes));
    u64 address = map.address;
    bool inside = true;
    for (u32 axis = 0, rest = offset / map.item_bytes; axis < kRank; rest /= map.box[axis++]) {
      const u32 index = x.get<s32>(map_operand + kAddressWords + axis, lane) + rest % map.box[axis];
      inside &= index < map.shape[axis];
      address += index * map.strides[axis];
    }
    if (kLoads) memset(near, 0, map.item_bytes);
    if (!inside) continue;
    char* far = reach<Space::global>(address, map.item_bytes, kLoads ? reading() : writing());
    memcpy(kLoads ? near : far, kLoads ? far : near, map.item_bytes);
  }
  return bytes;
}

// Operands: the place in shared memory, the map and its coordinates, and an mbarrier.
template <int kRank> void load_box(const Issue& x) {
  x.each([&](int lane) {
    Mbarrier& barrier = mbarrier_at(x.address(2 * kAddressWords + kRank, lane));
    const Access access{stamp_of_agent(agent_of(barrier)) | kAsync, true, false};
    auto piece = [&](u32 address) { return reach<Space::shared>(address, 16, access); };
    advance(barrier, 0, copy_box<kRank, true>(x, lane, kAddressWords, x.address(0, lane), piece));
  });
}

static InFlight box_stores[kMaxThreads];

// Operands: the map and its coordinates, and the place in shared memory.
template <int kRank> void store_box(const Issue& x) {
  x.each([&](int lane) {
    auto piece = [&](u32 address) { return box_stores[launch.thread].begin(address, 16, false); };
    copy_box<kRank, false>(x, lane, 0, x.address(kAddressWords + kRank, lane), piece);
  });
}

static void commit_box_stores(const Issue& x) {
  x.each([&](int) { ++box_stores[launch.thread].committed; });
}

static void wait_for_box_stores(const Issue& x) {
  Stamp* reads = shared_reads[x.warp.index];
  x.each([&](int) { box_stores[launch.thread].wait(x.uniform(0), reads, reading().stamp); });
}
