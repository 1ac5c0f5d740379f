/* All that a CPU kernel needs from TVM's runtime: parallel loops and scratch memory.
 * Linked into every CPU library. The loader passes in two functions of torch's stable C ABI,
 * so loops run on torch's own threads and the library does not depend on libtorch. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

/* From libtvm_ffi: sets the exception that the calling thread raises in Python. */
void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count);

static void raise_error(const char *kind, const char *message) {
  TVMFFIErrorSetRaisedFromCStrParts(kind, &message, 1);
}

/* ---- Scratch memory ----
 * Each thread keeps one spare block between uses, so a task normally allocates nothing. */

enum { ALIGNMENT = 64 };

typedef struct {
  uint64_t capacity;
  _Alignas(ALIGNMENT) char data[];
} Block;

static pthread_key_t spare_key;
static int has_spare_key;

__attribute__((constructor)) static void create_spare_key(void) {
  has_spare_key = pthread_key_create(&spare_key, free) == 0;
}

static Block *take_spare(void) {
  Block *block = has_spare_key ? pthread_getspecific(spare_key) : NULL;
  if (block) pthread_setspecific(spare_key, NULL);
  return block;
}

static void *allocate(int device_type, int device_id, uint64_t bytes, int type_code, int bits) {
  Block *block = take_spare();
  if (block && block->capacity >= bytes) return block->data;
  free(block);
  if (bytes > INT64_MAX || posix_memalign((void **)&block, ALIGNMENT, sizeof(Block) + bytes)) {
    raise_error("MemoryError", "a longattn kernel could not allocate its scratch memory");
    return NULL;
  }
  block->capacity = bytes;
  return block->data;
}

static int release(int device_type, int device_id, void *data) {
  Block *block = (Block *)data - 1, *other = take_spare();
  if (other && other->capacity > block->capacity) {
    free(block);
    block = other;
  } else {
    free(other);
  }
  if (!has_spare_key || pthread_setspecific(spare_key, block)) free(block);
  return 0;
}

/* ---- Parallel loops ----
 * TVM's loop body runs slice `index` of `Slicing.count` equal slices of the loop's range. */

typedef struct {
  void *barrier; /* Unused: slices never wait for each other. */
  int32_t count;
} Slicing;

typedef int (*Body)(int index, Slicing *slicing, void *closure);

typedef struct {
  Body body;
  void *closure;
  Slicing slicing;
  int failed;
  _Alignas(ALIGNMENT) int next;
} Loop;

static int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain,
                               void (*work)(int64_t, int64_t, void *), void *context);
static int32_t (*get_num_threads)(uint32_t *count);

/* Without `torch_parallel_for`, each loop starts threads of its own. */
void longattn_bind_threads(void *torch_parallel_for, void *torch_get_num_threads) {
  parallel_for = torch_parallel_for;
  get_num_threads = torch_get_num_threads;
}

/* A fork copies OpenMP's record of its threads but not the threads, so the child's next loop on
 * torch's pool would wait for ever. */
static void forget_pool(void) { parallel_for = NULL; }

__attribute__((constructor)) static void watch_for_forks(void) {
  pthread_atfork(NULL, NULL, forget_pool);
}

/* Each thread pulls slices until none is left, so neither a slow core nor uneven work holds up
 * the call. */
static void pull_slices(int64_t begin, int64_t end, void *context) {
  Loop *loop = context;
  int index;
  while ((index = __atomic_fetch_add(&loop->next, 1, __ATOMIC_RELAXED)) < loop->slicing.count)
    if (loop->body(index, &loop->slicing, loop->closure))
      __atomic_store_n(&loop->failed, 1, __ATOMIC_RELAXED);
}

static void *pull_on_new_thread(void *loop) {
  pull_slices(0, 0, loop);
  return NULL;
}

/* If a thread cannot be started, the others take its slices. */
static int run_on_new_threads(Loop *loop, uint32_t threads) {
  pthread_t others[threads];
  uint32_t started = 0;
  while (started < threads - 1 && !pthread_create(&others[started], NULL, pull_on_new_thread, loop))
    started++;
  pull_slices(0, 0, loop);
  while (started) pthread_join(others[--started], NULL);
  return 0;
}

/* TVM does not say how long a loop is, so a kernel announces that just before it. A short loop
 * then wakes no more threads, and hands out no more slices, than it has steps. */
static pthread_key_t length_key;
static int has_length_key;

__attribute__((constructor)) static void create_length_key(void) {
  has_length_key = pthread_key_create(&length_key, NULL) == 0;
}

__attribute__((visibility("hidden"))) int32_t longattn_announce_loop(int64_t length) {
  return has_length_key ? pthread_setspecific(length_key, (void *)(intptr_t)length) : 0;
}

static uint32_t at_most_announced(uint32_t count) {
  intptr_t length = has_length_key ? (intptr_t)pthread_getspecific(length_key) : 0;
  return length > 0 && length < count ? length : count;
}

static int launch(Body body, void *closure, int requested_slices) {
  uint32_t threads = 1;
  if (get_num_threads) get_num_threads(&threads);
  /* Enough slices to even out the load, and few enough that handing them out costs nothing. */
  uint32_t slices = at_most_announced(48 + 8 * threads);
  threads = at_most_announced(threads);
  longattn_announce_loop(0);
  if (threads <= 1) return body(0, &(Slicing){NULL, 1}, closure);

  Loop loop = {body, closure, {NULL, slices}};
  int status = parallel_for ? parallel_for(0, threads, 1, pull_slices, &loop)
                            : run_on_new_threads(&loop, threads);
  if (!status && !loop.failed) return 0;
  /* A slice's own error stays on the thread that ran it. */
  raise_error("RuntimeError", "a longattn kernel failed on a worker thread: out of memory?");
  return -1;
}

/* These override the weak slots that TVM emits. They are hidden, or tvm_ffi.load_module would
 * point them at TVM's own thread pool in any process that has imported tvm. */
#pragma GCC visibility push(hidden)
void *__TVMBackendParallelLaunch = launch;
void *__TVMBackendAllocWorkspace = allocate;
void *__TVMBackendFreeWorkspace = release;
#pragma GCC visibility pop
