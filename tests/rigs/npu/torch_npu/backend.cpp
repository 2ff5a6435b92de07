// What Python cannot do for a PrivateUse1 device: memory, the device guard, generators and views.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <cstring>
#include <map>

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr auto kNpu = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 2;
constexpr int kPlain = 2;
constexpr int kGarbage = 0xFF;  // NaN in every type of float
constexpr uintptr_t kUnmapped = uintptr_t{1} << 62;  // set in each device address, so that the host faults on it

// ---- The current device and streams. A stream's id, modulo kDevices, is its device.

enum Request { RECORD, WAIT, IS_DONE, SYNC_EVENT, SYNC_STREAM, SYNC_DEVICE, DRAIN };
long (*streams_py)(int, long, long);

thread_local int current_device = 0;  // also in a new thread, whatever its parent has chosen
thread_local long current_streams[kDevices] = {0, 1};
std::atomic<long> streams_made{0};
std::atomic<int> opened_devices{0};  // a bit for each

int opened(int index) {
  TORCH_CHECK(0 <= index && index < kDevices, "There is no npu:", index);
  opened_devices |= 1 << index;
  return index;
}

long ask_streams(Request request, long stream, void* event = nullptr) {
  long answer = streams_py(request, stream, reinterpret_cast<long>(event));
  TORCH_CHECK(answer >= 0, "Queued work has failed; its error is printed above.");
  return answer;
}

int index_of(Device device) { return device.has_index() ? device.index() : current_device; }
Stream stream_of(long id) { return Stream(Stream::UNSAFE, Device(kNpu, id % kDevices), id); }

struct Block {
  c10::Storage bytes;  // on the host. Queued work keeps them, also after the block is freed.
  long stream;
  bool is_recorded = false;  // by record_stream
  int format = kPlain;
  size_t tiled_dims = 0;
};

Block& block_of(const c10::DataPtr& data) { return *static_cast<Block*>(data.get_context()); }
Block& block_of(const at::Tensor& tensor) { return block_of(tensor.storage().data_ptr()); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kNpu; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(kNpu, current_device); }
  void setDevice(Device device) const override { current_device = opened(index_of(device)); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = index_of(device); }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override { return stream_of(current_streams[index_of(device)]); }
  Stream getDefaultStream(Device device) const override { return stream_of(index_of(device)); }
  Stream getNewStream(Device device, int) const override {
    return stream_of(++streams_made * kDevices + opened(index_of(device)));
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream stream) const override {
    return stream_of(std::exchange(current_streams[stream.device_index()], stream.id()));
  }
  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(ask_streams(RECORD, stream.id(), *event));
  }
  void block(void* event, const Stream& stream) const override { ask_streams(WAIT, stream.id(), event); }
  bool queryEvent(void* event) const override { return !event || ask_streams(IS_DONE, 0, event); }
  void synchronizeEvent(void* event) const override { ask_streams(SYNC_EVENT, 0, event); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream&) const override {
    block_of(data).is_recorded = true;
  }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 0; }
  bool queryStream(const Stream& stream) const override { return ask_streams(IS_DONE, stream.id()); }
  void synchronizeStream(const Stream& stream) const override { ask_streams(SYNC_STREAM, stream.id()); }
  void synchronizeDevice(DeviceIndex index) const override { ask_streams(SYNC_DEVICE, opened(index)); }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

// ---- Memory

struct Usage {
  long now = 0, peak = 0, allocations = 0;
  void add(long size) {
    peak = std::max(peak, now += size);
    allocations += size > 0;
  }
};

// Never destroyed, since tensors are freed until the process ends.
struct Books {
  std::mutex lock;
  Usage device, pinned;
  std::map<const char*, size_t> pinned_sizes;
  std::vector<std::pair<long, long>> freed_in_use;  // the address of the bytes, and the block's stream
}& books = *new Books;

bool refuses_float64 = true;

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    int device = opened(current_device);
    c10::Storage bytes({}, static_cast<int64_t>(size), c10::GetDefaultCPUAllocator());
    auto* block = new Block{std::move(bytes), current_streams[device]};
    auto address = reinterpret_cast<uintptr_t>(block->bytes.mutable_data());
    if (size) std::memset(block->bytes.mutable_data(), kGarbage, size);
    std::lock_guard held(books.lock);
    books.device.add(size);
    return {size ? reinterpret_cast<void*>(address | kUnmapped) : nullptr, block, &release, Device(kNpu, device)};
  }
  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    std::lock_guard held(books.lock);
    books.device.add(-static_cast<long>(block->bytes.nbytes()));
    if (block->bytes.use_count() > 1 && !block->is_recorded) {
      books.freed_in_use.emplace_back(reinterpret_cast<long>(block->bytes.data()), block->stream);
    }
  }
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "Not simulated."); }
} device_allocator;
REGISTER_ALLOCATOR(kNpu, &device_allocator)

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    opened(current_device);
    void* data = std::aligned_alloc(4096, (size / 4096 + 1) * 4096);
    std::memset(data, kGarbage, std::min(size, size_t{1} << 20));
    std::lock_guard held(books.lock);
    books.pinned_sizes[static_cast<char*>(data)] = size;
    books.pinned.add(size);
    return {data, data, &release, Device(c10::kCPU)};
  }
  static void release(void* data) {
    std::lock_guard held(books.lock);
    books.pinned.add(-static_cast<long>(books.pinned_sizes.extract(static_cast<char*>(data)).mapped()));
    std::free(data);
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} pinned_allocator;

struct DeviceGenerator final : at::CPUGeneratorImpl {
  explicit DeviceGenerator(int index) {
    device_ = Device(kNpu, index);
    key_set_ = c10::DispatchKeySet(c10::DispatchKey::PrivateUse1);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  bool hasPrimaryContext(DeviceIndex index) const override { return opened_devices >> index & 1; }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<DeviceGenerator>(index); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard held(books.lock);
    auto after = books.pinned_sizes.upper_bound(static_cast<const char*>(data));
    return after != books.pinned_sizes.begin() && data <= std::prev(after)->first + std::prev(after)->second;
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    c10::DeviceGuard guard(storage.device());
    c10::DataPtr fresh = device_allocator.allocate(size);
    if (size_t kept = std::min(size, storage.nbytes())) {
      ask_streams(DRAIN, current_streams[current_device]);
      std::memcpy(block_of(fresh).bytes.mutable_data(), block_of(storage.data_ptr()).bytes.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(fresh));
    storage.set_nbytes(size);
  }
};

// ---- Operators

const c10::DispatchKeySet kNpuKeys(c10::DispatchKey::PrivateUse1), kCpuKeys(c10::DispatchKey::CPU);

at::ScalarType supported(std::optional<at::ScalarType> given) {
  auto dtype = c10::dtype_or_default(given);
  TORCH_CHECK(!refuses_float64 || (dtype != at::kDouble && dtype != at::kComplexDouble), "An NPU has no ", dtype);
  return dtype;
}

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<Device> device, std::optional<bool>, std::optional<at::MemoryFormat> order) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &device_allocator, kNpuKeys, supported(dtype), order);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, kNpuKeys, supported(dtype));
}

// A CPU tensor of the same bytes: the only way to them.
at::Tensor backing(const at::Tensor& tensor) {
  c10::Storage bytes = block_of(tensor).bytes;
  TORCH_CHECK(!tensor.numel() || bytes.nbytes(), "The tensor's storage has been freed.");
  auto result = at::detail::make_tensor<c10::TensorImpl>(std::move(bytes), kCpuKeys, tensor.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  result._set_conj(tensor.is_conj());
  result._set_neg(tensor.is_neg());
  return result;
}

void record_stream(at::Tensor& tensor, Stream) { block_of(tensor).is_recorded = true; }
int64_t get_format(const at::Tensor& tensor) { return block_of(tensor).format; }

void set_format(const at::Tensor& tensor, int64_t format) {
  block_of(tensor).format = format;
  block_of(tensor).tiled_dims = tensor.dim();
}

// The CPU's kernels for these touch no memory.
void metadata_only(const c10::OperatorHandle& op, torch::jit::Stack* stack) { op.redispatchBoxed(kCpuKeys, stack); }

// For a tiled tensor and another number of dimensions, the result is a view of a plain copy. Writes to it are lost.
void as_strided(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::IValue* arguments = &*(stack->end() - 4);
  at::Tensor self = arguments[0].toTensor();
  if (get_format(self) != kPlain && arguments[1].toListRef().size() != block_of(self).tiled_dims) {
    auto whole = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(self.storage()), kNpuKeys, self.dtype());
    whole.unsafeGetTensorImpl()->set_sizes_contiguous({int64_t(self.storage().nbytes() / self.element_size())});
    arguments[0] = whole.clone();
    if (arguments[3].isNone()) arguments[3] = self.storage_offset();
  }
  metadata_only(op, stack);
}

TORCH_LIBRARY(npu_sim, library) {
  library.def("backing", &backing);
  library.def("get_format", &get_format);
  library.def("set_format", &set_format);
}

void fall_through(torch::Library& library) {
  for (auto* name : {"backing", "get_format", "set_format"}) {
    library.impl(name, torch::CppFunction::makeFallthrough());
  }
}

TORCH_LIBRARY_IMPL(npu_sim, Conjugate, library) { fall_through(library); }
TORCH_LIBRARY_IMPL(npu_sim, Negative, library) { fall_through(library); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
  library.impl("record_stream", &record_stream);
  library.impl("as_strided", torch::CppFunction::makeFromBoxedFunction<&as_strided>());
  for (auto* name : {"view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to",
                     "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&metadata_only>());
  }
}

}  // namespace

extern "C" {

void npu_start(long (*streams)(int, long, long)) {
  streams_py = streams;
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

long npu_current_stream(int device) { return current_streams[opened(device)]; }
int npu_opened_devices() { return opened_devices; }
void npu_refuse_float64(bool refuses) { refuses_float64 = refuses; }

void npu_memory(long* figures, bool reset_peaks) {
  std::lock_guard held(books.lock);
  for (Usage* usage : {&books.device, &books.pinned}) {
    if (reset_peaks) usage->peak = usage->now;
    *figures++ = usage->now;
    *figures++ = usage->peak;
    *figures++ = usage->allocations;
  }
}

bool npu_next_freed(long* address, long* stream) {
  std::lock_guard held(books.lock);
  if (books.freed_in_use.empty()) return false;
  std::tie(*address, *stream) = books.freed_in_use.back();
  books.freed_in_use.pop_back();
  return true;
}
}
