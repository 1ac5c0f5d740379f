/* The most arithmetic that a core can do, and the most memory that it can read.
 * VECTOR_BYTES and CHAINS come from the command line. The chains of multiply-adds are independent,
 * so that none waits for another, and there are few enough to stay in registers. */
#include <stdint.h>

typedef float Vector __attribute__((vector_size(VECTOR_BYTES)));

static volatile float factor = 0.999f, addend = 0.001f, sink;

/* A callback for torch_parallel_for. `context` points to the number of steps. */
void multiply_add(int64_t begin, int64_t end, void *context) {
  Vector zero = {0}, a = zero + factor, b = zero + addend, chains[CHAINS];
  int64_t steps = *(int64_t *)context * (end - begin);
#pragma GCC unroll 32
  for (int c = 0; c < CHAINS; c++) chains[c] = b * (float)(c + 1);
  for (int64_t step = 0; step < steps; step++) {
#pragma GCC unroll 32
    for (int c = 0; c < CHAINS; c++) chains[c] = chains[c] * a + b;
  }
#pragma GCC unroll 32
  for (int c = 0; c < CHAINS; c++) zero += chains[c];
  for (unsigned lane = 0; lane < VECTOR_BYTES / sizeof(float); lane++) sink = zero[lane];
}

typedef int32_t Bits __attribute__((vector_size(VECTOR_BYTES), aligned(4)));
typedef struct {
  const char *start;
  int64_t bytes, streams; /* For each thread. */
} Region;

/* Another callback: reads each thread's part of a region once, as several streams side by side. */
void read_memory(int64_t begin, int64_t end, void *context) {
  const Region *region = context;
  int64_t length = region->bytes / region->streams;
  Bits seen = {0};
  for (int64_t thread = begin; thread < end; thread++)
    for (int64_t at = 0; at < length; at += 64)
      for (int64_t stream = 0; stream < region->streams; stream++)
        seen |= *(const Bits *)(region->start + thread * region->bytes + stream * length + at);
  sink = seen[0];
}
