/* Multiply-adds that never touch memory: the most arithmetic that a core can do.
 * VECTOR_BYTES and CHAINS come from the command line. The chains are independent, so that
 * none waits for another, and there are few enough to stay in registers. */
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
