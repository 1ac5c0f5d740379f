/* Runs one kernel library's functions for a parent on another processor: driver LIBRARY SLACK.
 *
 * Every number is a little-endian int64. A request on standard input is the symbol's length and
 * text, the number of arguments, and each argument: its TVM-FFI type index, then the bits of a
 * scalar, or a tensor's type code, bits, rank, shape, strides, size in bytes and bytes.
 * The answer on standard output is each tensor's bytes. An error ends the process. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <tvm/ffi/c_api.h>

enum { MAX_ARGUMENTS = 64, MAX_RANK = 8, GUARD = 1 << 16 };

typedef struct {
  DLTensor tensor;
  int64_t shape[MAX_RANK], strides[MAX_RANK], bytes, mapped;
  char *mapping;
} Buffer;

static void require(int condition, const char *message) {
  if (condition) return;
  fprintf(stderr, "%s\n", message);
  exit(1);
}

/* Stands in for libtvm_ffi. */
void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
  fprintf(stderr, "%s: ", kind);
  for (int32_t i = 0; i < count; i++) fputs(parts[i] ? parts[i] : "", stderr);
  fputs("\n", stderr);
}

/* Stands in for torch. Given no pool, the library's shim starts the threads. */
static int32_t get_num_threads(uint32_t *count) {
  *count = 2;
  return 0;
}

static void receive(void *data, int64_t bytes) {
  require(fread(data, 1, bytes, stdin) == (size_t)bytes, "the request ended early");
}

static int64_t receive_integer(void) {
  int64_t value;
  receive(&value, sizeof value);
  return value;
}

static int64_t slack;

/* The data has an inaccessible page `slack` bytes before its start, or after its end. */
static void *allocate_guarded(Buffer *buffer, int at_end) {
  int64_t room = ((buffer->bytes + 2 * slack) / GUARD + 1) * GUARD;
  buffer->mapped = room + 2 * GUARD;
  buffer->mapping = mmap(NULL, buffer->mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(buffer->mapping != MAP_FAILED, "mmap failed");
  require(!mprotect(buffer->mapping + GUARD, room, PROT_READ | PROT_WRITE), "mprotect failed");
  return buffer->mapping + GUARD + (at_end ? room - buffer->bytes - slack : slack);
}

static DLTensor *receive_tensor(Buffer *buffer, int at_end) {
  DLTensor *tensor = &buffer->tensor;
  *tensor = (DLTensor){.device = {kDLCPU, 0}, .shape = buffer->shape, .strides = buffer->strides};
  tensor->dtype.code = receive_integer();
  tensor->dtype.bits = receive_integer();
  tensor->dtype.lanes = 1;
  tensor->ndim = receive_integer();
  require(tensor->ndim <= MAX_RANK, "too many axes");
  receive(buffer->shape, tensor->ndim * sizeof(int64_t));
  receive(buffer->strides, tensor->ndim * sizeof(int64_t));
  buffer->bytes = receive_integer();
  tensor->data = allocate_guarded(buffer, at_end);
  receive(tensor->data, buffer->bytes);
  return tensor;
}

static void serve(TVMFFISafeCallType kernel) {
  TVMFFIAny arguments[MAX_ARGUMENTS] = {0}, result = {0};
  Buffer buffers[MAX_ARGUMENTS];
  int64_t count = receive_integer(), tensors = 0;
  require(count <= MAX_ARGUMENTS, "too many arguments");
  for (int64_t i = 0; i < count; i++) {
    arguments[i].type_index = receive_integer();
    if (arguments[i].type_index == kTVMFFIDLTensorPtr)
      arguments[i].v_ptr = receive_tensor(&buffers[tensors++], rand() % 4 != 0);
    else
      arguments[i].v_int64 = receive_integer();
  }
  require(!kernel(NULL, arguments, count, &result), "the kernel failed");
  for (Buffer *buffer = buffers; buffer < buffers + tensors; buffer++) {
    fwrite(buffer->tensor.data, 1, buffer->bytes, stdout);
    munmap(buffer->mapping, buffer->mapped);
  }
  fflush(stdout);
}

static void *find(void *library, const char *name) {
  void *symbol = dlsym(library, name);
  if (!symbol) require(0, dlerror());
  return symbol;
}

int main(int argc, char **argv) {
  require(argc == 3, "usage: driver LIBRARY SLACK");
  slack = atoi(argv[2]);
  void *library = dlopen(argv[1], RTLD_NOW);
  if (!library) require(0, dlerror());
  void (*bind_threads)(void *, void *) = find(library, "longattn_bind_threads");
  bind_threads(NULL, get_num_threads);

  int64_t length;
  while (fread(&length, sizeof length, 1, stdin)) {
    char name[256] = {0};
    require(length < (int64_t)sizeof name, "the symbol is too long");
    receive(name, length);
    serve(find(library, name));
  }
  return 0;
}
