// A second torch device, in host memory. It computes with the CPU's operators, but it refuses
// mixed devices as CUDA does, and can refuse whatever would make the host wait for a GPU.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <set>

extern "C" {
bool waiting_is_forbidden;
}

namespace {

using namespace at;
using std::optional;

const Device kDevice(kPrivateUse1, 0);
const DispatchKeySet kKeys(DispatchKey::PrivateUse1);
// The host must read the device's values to know these operators' results, or their sizes.
const std::set<std::string> kWaiting = {"aten::_local_scalar_dense",
                                        "aten::equal",
                                        "aten::nonzero",
                                        "aten::masked_select",
                                        "aten::bincount",
                                        "aten::_unique2",
                                        "aten::unique_dim",
                                        "aten::unique_consecutive"};
// These only describe memory, so the CPU's code serves as it is.
const char* const kLayoutOperators[] = {"as_strided",
                                        "view",
                                        "unfold",
                                        "_reshape_alias",
                                        "view_as_real",
                                        "view_as_complex",
                                        "is_set_to",
                                        "set_.source_Storage",
                                        "set_.source_Storage_storage_offset",
                                        "set_.source_Tensor"};

thread_local int fallback_depth;  // The fallback's own copies are no part of the model.

void wait_for_device(const std::string& why) {
  TORCH_CHECK(!waiting_is_forbidden || fallback_depth, "called a synchronizing operation: ", why);
}

// New memory is NaN as any float and -1 as any integer, so that a use of it shows. A huge block
// is for a test of large offsets, and its pages take no memory until they are touched.
constexpr size_t kHuge = 1 << 30;
struct : c10::Allocator {
  DataPtr allocate(size_t bytes) override {
    void* data = bytes ? aligned_alloc(512, (bytes + 511) / 512 * 512) : nullptr;
    TORCH_CHECK(data || !bytes, "out of memory");
    if (bytes && bytes < kHuge) memset(data, 0xFF, bytes);
    return {data, data, free, kDevice};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    memcpy(to, from, bytes);
  }
} allocator;

Tensor host_view(const Tensor& x) {
  if (x.is_cpu()) return x;
  void* data = const_cast<void*>(x.const_data_ptr());
  Tensor view = from_blob(data, x.sizes(), x.strides(), [x](void*) {}, x.options().device(kCPU));
  view._set_neg(x.is_neg());
  return view;
}

Tensor allocate(IntArrayRef sizes, optional<ScalarType> type, optional<Layout>, optional<Device>,
                optional<bool>, optional<MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(type), format);
}

Tensor allocate_strided(IntArrayRef sizes, IntArrayRef strides, optional<ScalarType> type,
                        optional<Layout>, optional<Device>, optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys,
                                           c10::dtype_or_default(type));
}

Tensor copy(const Tensor& from, const Tensor& to, bool) {
  if (!to.numel()) return to;
  if (from.device() != to.device()) wait_for_device("a copy between the host and the device");
  host_view(to).copy_(host_view(from));
  return to;
}

Tensor resize_and_copy(const Tensor& from, const Tensor& to) {
  return copy(from, to.resize_(from.sizes()), false);
}

void check_argument(const std::string& name, const c10::Argument& formal, const IValue& value) {
  if (value.isList()) {
    for (const IValue& item : value.toListRef()) check_argument(name, formal, item);
  }
  TORCH_CHECK(!value.isGenerator(), name, " got the CPU's generator for a tensor on the device");
  if (!value.isTensor() || !value.toTensor().defined()) return;
  const Tensor& x = value.toTensor();
  if (formal.name() == "indices" && name.find("index") != std::string::npos) {
    if (x.is_cpu() || x.scalar_type() == kBool) wait_for_device("an index on the host, or a mask");
    return;
  }
  const bool is_scalar = x.dim() == 0 && !(formal.alias_info() && formal.alias_info()->isWrite());
  TORCH_CHECK(!x.is_cpu() || is_scalar, "Expected all tensors to be on the same device, but ",
              formal.name(), " of ", name, " is on the CPU");
}

void on_a_copy(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  const auto& formals = op.schema().arguments();
  IValue* values = stack->data() + stack->size() - formals.size();
  const bool sizes_unknown = name == "aten::repeat_interleave" && values[1].isNone();
  if (kWaiting.count(name) || sizes_unknown) wait_for_device(name);
  for (size_t i = 0; i < formals.size(); ++i) check_argument(name, formals[i], values[i]);
  if (formals.size() > 1 && formals[1].name() == "indices" && values[1].isList()) {
    // TorchScript gives this list a type in which the fallback would not look for tensors.
    c10::List<optional<Tensor>> indices;
    for (const IValue& index : values[1].toListRef()) indices.push_back(index.toOptional<Tensor>());
    values[1] = indices;
  }
  ++fallback_depth;
  const auto leave = c10::make_scope_exit([] { --fallback_depth; });
  native::cpu_fallback(op, stack);
}

template <DispatchKey kKey> void in_place(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(kKey, *stack);
}

template <c10::BoxedKernel::BoxedKernelFunction* kFunction> torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kFunction>();
}

struct Guard : c10::impl::NoOpDeviceGuardImpl<kPrivateUse1> {
  Device getDevice() const override { return kDevice; }
  Device exchangeDevice(Device) const override { return kDevice; }
  c10::Stream getStream(Device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, kDevice);
  }
  c10::Stream getDefaultStream(Device) const override { return getStream(kDevice); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(kDevice); }
  void record(void**, const c10::Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

struct : PrivateUse1HooksInterface {
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    DataPtr data = allocator.allocate(bytes);
    if (size_t kept = std::min(bytes, storage.nbytes())) memcpy(data.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
} hooks;

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(boxed<on_a_copy>()); }

TORCH_LIBRARY_IMPL(aten, SparseCsrPrivateUse1, m) {
  constexpr DispatchKey kKey = DispatchKey::SparseCsrCPU;
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findOp(name);
    if (name.getNamespace() == "aten" && op->hasKernelForDispatchKey(kKey)) {
      m.impl(c10::toString(name).c_str(), boxed<in_place<kKey>>());
    }
  }
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  c10::SetAllocator(kPrivateUse1, &allocator);
  RegisterPrivateUse1HooksInterface(&hooks);
  m.impl("empty.memory_format", allocate);
  m.impl("empty_strided", allocate_strided);
  m.impl("_copy_from", copy);
  m.impl("_copy_from_and_resize", resize_and_copy);
  m.impl("resize_", boxed<in_place<DispatchKey::CPU>>());
  for (const char* name : kLayoutOperators) m.impl(name, boxed<in_place<DispatchKey::CPU>>());
}

TORCH_LIBRARY(simulated, m) { m.def("host_view(Tensor x) -> Tensor", host_view); }

// Autocast converts the arguments of longattn's operators, but of none of torch's.
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

// A lazy negation must reach `copy`, which the fallback of this key would call without end.
TORCH_LIBRARY_IMPL(aten, Negative, m) {
  m.impl("_copy_from", torch::CppFunction::makeFallthrough());
  m.impl("_copy_from_and_resize", torch::CppFunction::makeFallthrough());
}
