// An OpenCL runtime for TVM's wheel, which has the code generator and no runtime.
#include <tvm/ffi/cast.h>
#include <tvm/ffi/function.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "opencl_device.h"
#include "stored_module.h"

namespace tvm_ext {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxCachedPrograms = 2000;
fs::path cache_folder;

// A file holds its key and a checksum too, so that neither a collision nor damage is ever run.
class CachedProgram {
 public:
  explicit CachedProgram(std::string key)
      : key_(std::move(key)), path_(cache_folder / std::to_string(Hash(key_))) {}

  std::string Read() const {
    std::ostringstream content;
    content << std::ifstream(path_, std::ios::binary).rdbuf();
    const std::string stored = content.str(), head = key_ + '\0';
    const size_t start = stored.find('\0', head.size()) + 1;
    const std::string binary = start > head.size() ? stored.substr(start) : "";
    return stored == Entry(binary) ? binary : "";
  }

  // A cache that cannot be written only costs time.
  void Write(const std::string& binary) const {
    std::error_code failed;
    fs::create_directories(cache_folder, failed);
    std::vector<fs::path> files(fs::directory_iterator(cache_folder, failed), {});
    if (files.size() >= kMaxCachedPrograms) {
      for (size_t n = 0; n < files.size(); n += 2) fs::remove(files[n], failed);
    }
    const fs::path partial = path_.string() + "." + std::to_string(getpid());
    std::ofstream(partial, std::ios::binary) << Entry(binary);
    fs::rename(partial, path_, failed);
  }

 private:
  static size_t Hash(const std::string& text) { return std::hash<std::string>()(text); }
  std::string Entry(const std::string& binary) const {
    return key_ + '\0' + std::to_string(Hash(binary)) + '\0' + binary;
  }

  std::string key_;
  fs::path path_;
};

std::string BuildLog(Gpu& gpu, Handle program) {
  size_t size = 0;
  api().build_info(program, gpu.device, cl::kBuildLog, 0, nullptr, &size);
  std::string log(size, '\0');
  api().build_info(program, gpu.device, cl::kBuildLog, size, log.data(), nullptr);
  return log.c_str();
}

Handle Build(Gpu& gpu, const std::string& name, const std::string& source) {
  const CachedProgram cached(gpu.Text(cl::kName) + gpu.Text(cl::kDriverVersion) + source);
  cl::Status status;
  if (const std::string binary = cached.Read(); !binary.empty()) {
    const char* data = binary.data();
    const size_t size = binary.size();
    Handle program = api().from_binary(gpu.context, 1, &gpu.device, &size, &data, nullptr, &status);
    if (status == 0 && api().build(program, 1, &gpu.device, "", nullptr, nullptr) == 0) return program;
    if (status == 0) api().release_program(program);
  }
  if (source.find("cl_khr_fp16") != std::string::npos &&
      gpu.Text(cl::kExtensions).find("_fp16") == std::string::npos) {
    TVM_FFI_THROW(RuntimeError) << "OpenCL: " << gpu.Text(cl::kName)
                                << " has no float16, which this model needs";
  }
  const char* text = source.c_str();
  Handle program = api().from_source(gpu.context, 1, &text, nullptr, &status);
  Check(status, "reading the kernel " + name);
  if (api().build(program, 1, &gpu.device, "-w", nullptr, nullptr) != 0) {
    const std::string log = BuildLog(gpu, program);
    api().release_program(program);
    TVM_FFI_THROW(RuntimeError) << "OpenCL: " << gpu.Text(cl::kName) << " cannot build the kernel "
                                << name << ": " << log;
  }
  // PoCL has a cache of its own, and compiles everything again when asked for a binary.
  size_t size = 0;
  if (gpu.Text(cl::kVersion).find("PoCL") == std::string::npos &&
      api().program_info(program, cl::kBinarySizes, sizeof size, &size, nullptr) == 0 && size) {
    std::string binary(size, '\0');
    char* data = binary.data();
    if (api().program_info(program, cl::kBinaries, sizeof data, &data, nullptr) == 0) {
      cached.Write(binary);
    }
  }
  return program;
}

class OpenCLModule final : public StoredModule {
 public:
  using StoredModule::StoredModule;

  ~OpenCLModule() {
    for (auto& [key, kernel] : kernels_) api().release_kernel(kernel);
  }

  int GetPropertyMask() const final {
    return ffi::Module::kBinarySerializable | ffi::Module::kRunnable;
  }

  ffi::Optional<ffi::Function> GetFunction(const ffi::String& name) final {
    for (const Signature& signature : functions) {
      if (name != signature.name) continue;
      const auto alive = ffi::GetRef<ffi::Module>(this);
      return ffi::Function::FromPacked(
          [this, alive, &signature](ffi::PackedArgs args, ffi::Any*) { Launch(signature, args); });
    }
    return std::nullopt;
  }

 private:
  // Each kernel is a program of its own, after a comment that names it.
  std::string Source(const std::string& name) const {
    const std::string marker = "// Function: ";
    const size_t start = code.find(marker + name + "\n");
    if (start == code.npos) return code;
    return code.substr(start, code.find(marker, start + 1) - start);
  }

  Handle Kernel(Gpu& gpu, const std::string& name) {
    if (auto found = kernels_.find({&gpu, name}); found != kernels_.end()) return found->second;
    Handle program = Build(gpu, name, Source(name));
    cl::Status status;
    Handle kernel = api().kernel(program, name.c_str(), &status);
    api().release_program(program);
    Check(status, "finding the kernel " + name);
    return kernels_[{&gpu, name}] = kernel;
  }

  static cl::Status SetArgument(Handle kernel, uint32_t n, DLDataType type, ffi::AnyView value) {
    if (type.code == kDLOpaqueHandle) {
      const auto* block = static_cast<Block*>(value.cast<void*>());
      return api().set_argument(kernel, n, sizeof(Handle), block ? &block->memory : nullptr);
    }
    // Little-endian, so a narrower integer is the first bytes of a wide one.
    union {
      int64_t integer;
      float single;
      double wide;
    } number;
    if (type.code != kDLFloat) number.integer = value.cast<int64_t>();
    if (type.code == kDLFloat && type.bits == 32) number.single = value.cast<double>();
    if (type.code == kDLFloat && type.bits == 64) number.wide = value.cast<double>();
    return api().set_argument(kernel, n, (type.bits + 7) / 8, &number);
  }

  // A kernel that needs many registers may be allowed less than the device's largest group.
  // Drivers give various statuses for that, so after any refusal the built kernel is asked.
  static void CheckLimits(Gpu& gpu, Handle kernel, const std::string& name, size_t items) {
    size_t most = items;
    uint64_t bytes = 0;
    api().kernel_info(kernel, gpu.device, cl::kKernelGroupSize, sizeof most, &most, nullptr);
    api().kernel_info(kernel, gpu.device, cl::kKernelLocalMemory, sizeof bytes, &bytes, nullptr);
    const auto local = gpu.Get<uint64_t>(cl::kLocalMemory);
    if (items <= most && bytes <= local) return;
    TVM_FFI_THROW(RuntimeError) << "OpenCL: the kernel " << name << " has work-groups of " << items
                                << " items and " << bytes << " bytes, and the device allows it "
                                << most << " and " << local << ": compile for that device";
  }

  void Launch(const Signature& signature, ffi::PackedArgs args) {
    const size_t count = signature.arguments.size();
    TVM_FFI_ICHECK_EQ(static_cast<size_t>(args.size()), count + signature.launch_tags.size());
    size_t total[3] = {1, 1, 1}, group[3] = {1, 1, 1};
    for (size_t n = 0; n < signature.launch_tags.size(); ++n) {
      const std::string& tag = signature.launch_tags[n];
      const size_t axis = tag.back() - 'x';
      const int64_t extent = std::max<int64_t>(1, args[count + n].cast<int64_t>());
      TVM_FFI_ICHECK_LT(axis, 3) << "OpenCL: the launch parameter " << tag << " is not supported";
      total[axis] *= extent;
      if (tag.rfind("threadIdx", 0) == 0) group[axis] = extent;
    }
    Gpu& gpu = Gpu::At(Devices::current);
    std::lock_guard<std::mutex> lock(mutex_);  // a kernel holds its arguments
    Handle kernel = Kernel(gpu, signature.name);
    cl::Status status = 0;
    for (uint32_t n = 0; n < count && status == 0; ++n) {
      status = SetArgument(kernel, n, signature.arguments[n], args[n]);
    }
    if (status == 0) {
      status = api().launch(gpu.queue, kernel, 3, nullptr, total, group, 0, nullptr, nullptr);
    }
    if (status != 0) CheckLimits(gpu, kernel, signature.name, group[0] * group[1] * group[2]);
    if (status != 0) Check(status, "launching " + signature.name);
  }

  std::mutex mutex_;
  std::map<std::pair<Gpu*, std::string>, Handle> kernels_;
};

ffi::Array<ffi::Map<ffi::String, ffi::Any>> Describe() {
  ffi::Array<ffi::Map<ffi::String, ffi::Any>> all;
  for (const Gpu* gpu : Gpu::All()) {
    all.push_back({{"name", gpu->Text(cl::kName)},
                   {"version", gpu->Text(cl::kVersion)},
                   {"extensions", gpu->Text(cl::kExtensions)},
                   {"is_cpu", gpu->Get<uint64_t>(cl::kType) == cl::kCpu},
                   {"max_threads", gpu->Get<size_t>(cl::kMaxGroupSize)},
                   {"shared_bytes", gpu->Get<uint64_t>(cl::kLocalMemory)},
                   {"memory_bytes", gpu->Get<uint64_t>(cl::kGlobalMemory)},
                   {"image_width", gpu->Get<size_t>(cl::kImageWidth)},
                   {"image_height", gpu->Get<size_t>(cl::kImageHeight)},
                   {"image_layers", gpu->Get<size_t>(cl::kImageLayers)}});
  }
  return all;
}

template <typename Callable>
void Register(const char* name, Callable callable) {
  ffi::Function::SetGlobal(name, ffi::Function::FromTyped(callable), /*override=*/true);
}

void Install(ffi::String cache) {
  using Table = ffi::Map<ffi::String, ffi::ObjectRef>;
  cache_folder = std::string(cache);
  Register("device_api.opencl", [] {
    return static_cast<void*>(static_cast<rt::DeviceAPI*>(&Devices::Global()));
  });
  Register("DeviceAllocator.opencl", [](DLDevice, int type) {
    rt::memory::Allocator* allocator = new Allocator(static_cast<rt::memory::AllocatorType>(type));
    return static_cast<void*>(allocator);
  });
  Register("ffi.Module.create.opencl", [](ffi::Bytes code, ffi::String format, Table table, ffi::Any) {
    return ffi::Module(ffi::make_object<OpenCLModule>("opencl", code, format, table));
  });
  Register("ffi.Module.load_from_bytes.opencl", [](ffi::Bytes saved) {
    return ffi::Module(ffi::make_object<OpenCLModule>("opencl", saved));
  });
}

// `module` with machine code in place of its source, to be saved.
ffi::Module WithCode(ffi::Module module, ffi::String format, ffi::Bytes code) {
  auto stored = ffi::make_object<StoredModule>(module->kind(), module->SaveToBytes());
  stored->format = format;
  stored->code.assign(code.data(), code.size());
  return ffi::Module(stored);
}

ffi::Bytes Saved(ffi::Module module) { return module->SaveToBytes(); }

}  // namespace
}  // namespace tvm_ext

TVM_FFI_DLL_EXPORT_TYPED_FUNC(install, tvm_ext::Install);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(describe, tvm_ext::Describe);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(with_code, tvm_ext::WithCode);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(saved, tvm_ext::Saved);
