// OpenCL devices and their memory, as TVM's DeviceAPI and allocator.
#pragma once
#include <tvm/ffi/container/tensor.h>
#include <tvm/runtime/device_api.h>
// The wheel lacks a header that its tensor.h includes, and the allocator needs only two names.
#define TVM_RUNTIME_TENSOR_H_
namespace tvm::runtime {
class Tensor;
}
template <>
struct std::hash<DLDevice> {
  size_t operator()(DLDevice) const;
};
#include <tvm/runtime/memory/memory_manager.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "opencl_api.h"

namespace tvm_ext {

namespace ffi = tvm::ffi;
namespace rt = tvm::runtime;
using cl::api;
using cl::Check;
using cl::Handle;

// What a tensor's data pointer points to. An image has a region: width, height and layers.
struct Block {
  Handle memory;
  size_t bytes;
  std::array<size_t, 3> region;
  bool IsImage() const { return region[0] != 0; }
};

class Gpu {
 public:
  explicit Gpu(Handle device) : device(device) {}

  // Every device, GPUs first.
  static const std::vector<Gpu*>& All() {
    static const auto* all = new std::vector<Gpu*>(Discover());
    return *all;
  }

  static Gpu& At(int index) {
    static const pid_t owner = getpid();
    if (index < 0 || index >= static_cast<int>(All().size())) {
      TVM_FFI_THROW(RuntimeError) << "OpenCL: there is no device " << index
                                  << "; `tvm-ext devices` says what to install";
    }
    if (owner != getpid()) {
      TVM_FFI_THROW(RuntimeError) << "OpenCL: a driver cannot be used again after a fork";
    }
    Gpu& gpu = *All()[index];
    std::call_once(gpu.opened_, [&] {
      cl::Status status;
      gpu.context = api().context(nullptr, 1, &gpu.device, nullptr, nullptr, &status);
      Check(status, "opening the device");
      gpu.queue = api().queue(gpu.context, gpu.device, 0, &status);
      Check(status, "opening the device");
    });
    return gpu;
  }

  template <typename Number>
  int64_t Get(uint32_t key) const {
    Number value = 0;
    api().device_info(device, key, sizeof value, &value, nullptr);
    return static_cast<int64_t>(value);
  }

  std::string Text(uint32_t key) const {
    size_t size = 0;
    api().device_info(device, key, 0, nullptr, &size);
    std::string text(size, '\0');
    api().device_info(device, key, size, text.data(), nullptr);
    return text.c_str();
  }

  Handle device, context = nullptr, queue = nullptr;

 private:
  static std::vector<Gpu*> Discover() {
    std::vector<Handle> found;
    Handle platforms[16], devices[64];
    uint32_t count = 0, listed = 0;
    if (!api().platforms.address || api().platforms(16, platforms, &count) != 0) return {};
    for (uint64_t kind : {cl::kGpu, cl::kAnyDevice}) {
      for (uint32_t n = 0; n < std::min(count, 16u); ++n) {
        if (api().devices(platforms[n], kind, 64, devices, &listed) != 0) continue;
        std::copy_if(devices, devices + std::min(listed, 64u), std::back_inserter(found),
                     [&](Handle x) { return !std::count(found.begin(), found.end(), x); });
      }
    }
    std::vector<Gpu*> all;
    for (Handle device : found) all.push_back(new Gpu(device));
    return all;
  }

  std::once_flag opened_;
};

inline bool IsTexture(const std::string& scope) { return scope.find("texture") != scope.npos; }

// TVM's conventions: the axis before `split` is the height, and earlier ones are layers.
inline std::array<size_t, 3> ImageRegion(const int64_t* shape, int rank, const std::string& scope) {
  const int split = scope == "global.texture-weight" ? 1 : scope == "global.texture-nhwc" ? 2 : rank - 2;
  std::array<size_t, 3> region{1, 1, 1};
  for (int n = 0; n < rank - 1; ++n) region[n >= split ? 0 : n == split - 1 ? 1 : 2] *= shape[n];
  return region;
}

// Free blocks by device, size and region. Sizes of buffers are rounded so that they recur.
class Pool {
 public:
  static Pool& Global() {
    static auto* pool = new Pool;
    return *pool;
  }

  Block* Take(int device, size_t bytes, std::array<size_t, 3> region = {}) {
    if (!region[0]) {
      size_t step = 256;
      while (step * 16 < bytes) step *= 2;
      bytes = std::max(step, (bytes + step - 1) / step * step);
    }
    std::lock_guard<std::mutex> lock(mutex_);
    if (auto found = free_.find({device, bytes, region}); found != free_.end()) {
      Block* block = found->second;
      free_.erase(found);
      idle_bytes_ -= bytes;
      return block;
    }
    cl::Status status;
    Handle memory = Create(Gpu::At(device), bytes, region, &status);
    if (status != 0) {
      ReleaseIdle();
      memory = Create(Gpu::At(device), bytes, region, &status);
    }
    Check(status, "allocating " + std::to_string(bytes) + " bytes");
    return new Block{memory, bytes, region};
  }

  // The queue runs in order, so a block can be used again while kernels that read it are pending.
  void Give(int device, Block* block) {
    std::lock_guard<std::mutex> lock(mutex_);
    free_.emplace(Key{device, block->bytes, block->region}, block);
    idle_bytes_ += block->bytes;
    const size_t memory = Gpu::All()[device]->Get<uint64_t>(cl::kGlobalMemory);
    if (idle_bytes_ > memory / 4) ReleaseIdle();
  }

 private:
  using Key = std::tuple<int, size_t, std::array<size_t, 3>>;

  static Handle Create(Gpu& gpu, size_t bytes, std::array<size_t, 3> region, cl::Status* status) {
    if (!region[0]) return api().buffer(gpu.context, cl::kReadWrite, bytes, nullptr, status);
    const bool is_half = bytes == 8 * region[0] * region[1] * region[2];
    const cl::ImageFormat format{cl::kRgba, is_half ? cl::kHalf : cl::kFloat};
    const cl::ImageDescription shape{cl::kImageArray, region[0], region[1], 1, region[2]};
    return api().image(gpu.context, cl::kReadWrite, &format, &shape, nullptr, status);
  }

  void ReleaseIdle() {
    for (auto& [key, block] : free_) {
      api().release_memory(block->memory);
      delete block;
    }
    free_.clear();
    idle_bytes_ = 0;
  }

  std::mutex mutex_;
  std::multimap<Key, Block*> free_;
  size_t idle_bytes_ = 0;
};

class Devices final : public rt::DeviceAPI {
 public:
  static Devices& Global() {
    static auto* devices = new Devices;
    return *devices;
  }

  static inline thread_local int current = 0;

  void SetDevice(DLDevice device) final { current = device.device_id; }

  void GetAttr(DLDevice device, rt::DeviceAttrKind kind, ffi::Any* result) final {
    if (kind == rt::kExist) {
      *result = static_cast<int>(static_cast<size_t>(device.device_id) < Gpu::All().size());
      return;
    }
    const Gpu& gpu = Gpu::At(device.device_id);
    if (kind == rt::kMaxThreadsPerBlock) *result = gpu.Get<size_t>(cl::kMaxGroupSize);
    if (kind == rt::kWarpSize) *result = 1;
    if (kind == rt::kMaxSharedMemoryPerBlock) *result = gpu.Get<uint64_t>(cl::kLocalMemory);
    if (kind == rt::kMultiProcessorCount) *result = gpu.Get<uint32_t>(cl::kComputeUnits);
    if (kind == rt::kTotalGlobalMemory) *result = gpu.Get<uint64_t>(cl::kGlobalMemory);
    if (kind == rt::kDeviceName) *result = gpu.Text(cl::kName);
    if (kind == rt::kComputeVersion) *result = gpu.Text(cl::kVersion);
    if (kind == rt::kDriverVersion) *result = gpu.Text(cl::kDriverVersion);
    if (kind == rt::kImagePitchAlignment) *result = 1;
  }

  size_t GetDataSize(const DLTensor& tensor, ffi::Optional<ffi::String>) final {
    return ffi::GetDataSize(tensor);
  }

  void* AllocDataSpace(DLDevice device, size_t bytes, size_t, DLDataType) final {
    return Pool::Global().Take(device.device_id, bytes);
  }

  void* AllocDataSpace(DLDevice device, int rank, const int64_t* shape, DLDataType dtype,
                       ffi::Optional<ffi::String> given) final {
    const std::string scope = given.value_or("global");
    const size_t bytes = ffi::GetDataSize(ffi::Shape(shape, shape + rank).Product(), dtype);
    if (!IsTexture(scope)) return Pool::Global().Take(device.device_id, bytes);
    if (rank < 3 || shape[rank - 1] != 4 || dtype.code != kDLFloat || dtype.bits > 32 || !bytes) {
      TVM_FFI_THROW(ValueError) << "OpenCL: a texture holds four float32 or float16 values a texel";
    }
    return Pool::Global().Take(device.device_id, bytes, ImageRegion(shape, rank, scope));
  }

  void FreeDataSpace(DLDevice device, void* data) final {
    Pool::Global().Give(device.device_id, static_cast<Block*>(data));
  }

  void CopyDataFromTo(DLTensor* from, DLTensor* to, TVMStreamHandle) final {
    const size_t bytes = ffi::GetDataSize(*from);
    TVM_FFI_ICHECK(bytes == ffi::GetDataSize(*to) && ffi::IsContiguous(*from) && ffi::IsContiguous(*to))
        << "OpenCL: a copy needs two contiguous tensors of one size";
    if (bytes == 0) return;
    const bool reads = from->device.device_type == kDLOpenCL;
    const bool writes = to->device.device_type == kDLOpenCL;
    const auto *source = static_cast<Block*>(from->data), *target = static_cast<Block*>(to->data);
    if (reads && writes && !source->IsImage() && !target->IsImage() &&
        from->device.device_id == to->device.device_id) {
      Check(api().copy(Gpu::At(to->device.device_id).queue, source->memory, target->memory,
                       from->byte_offset, to->byte_offset, bytes, 0, nullptr, nullptr),
            "copying");
      return;
    }
    std::vector<char> staged(reads && writes ? bytes : 0);
    const DLTensor* host = reads ? to : from;
    void* data = reads && writes ? staged.data() : static_cast<char*>(host->data) + host->byte_offset;
    if (reads) Transfer(api().read, api().read_image, *from, data, bytes);
    if (writes) Transfer(api().write, api().write_image, *to, data, bytes);
  }

  void StreamSync(DLDevice device, TVMStreamHandle) final {
    Check(api().finish(Gpu::At(device.device_id).queue), "waiting for the device");
  }

 private:
  template <typename OfBuffer, typename OfImage>
  static void Transfer(const OfBuffer& of_buffer, const OfImage& of_image, const DLTensor& tensor,
                       void* data, size_t bytes) {
    const Block& block = *static_cast<Block*>(tensor.data);
    const size_t origin[3] = {};
    const Handle queue = Gpu::At(tensor.device.device_id).queue;
    TVM_FFI_ICHECK(!block.IsImage() || bytes == block.bytes) << "OpenCL: images are copied whole";
    Check(block.IsImage()
              ? of_image(queue, block.memory, 1, origin, block.region.data(), 0, 0, data, 0, nullptr, nullptr)
              : of_buffer(queue, block.memory, 1, tensor.byte_offset, bytes, data, 0, nullptr, nullptr),
          "copying");
  }
};

// TVM's own allocators refuse a texture's scope.
class Allocator final : public rt::memory::Allocator {
 public:
  using Buffer = rt::memory::Buffer;
  using rt::memory::Allocator::Allocator;

  Buffer Alloc(DLDevice device, size_t bytes, size_t, DLDataType) final {
    return Wrap(device, Pool::Global().Take(device.device_id, bytes));
  }

  Buffer Alloc(DLDevice device, ffi::Shape shape, DLDataType dtype, const std::string& scope) final {
    return Wrap(device, Devices::Global().AllocDataSpace(device, shape.size(), shape.data(), dtype,
                                                         ffi::String(scope)));
  }

  void Free(const Buffer& buffer) final { Devices::Global().FreeDataSpace(buffer.device, buffer.data); }

  // A texture in the virtual machine's storage. OpenCL 1.2 cannot lay an image over a buffer.
  void* CreateView(const Buffer& buffer, ffi::Shape shape, DLDataType dtype,
                   const std::string& scope) final {
    return Alloc(buffer.device, shape, dtype, scope).data;
  }

  void FreeView(DLDevice device, void* data) final { Devices::Global().FreeDataSpace(device, data); }

  size_t UsedMemory() const final { return 0; }

 private:
  Buffer Wrap(DLDevice device, void* block) const {
    Buffer buffer;
    buffer.data = block;
    buffer.size = static_cast<Block*>(block)->bytes;
    buffer.device = device;
    buffer.alloc_type = type();
    return buffer;
  }
};

}  // namespace tvm_ext
