// One compiled library with its weights, and the virtual machines that run it.

#pragma once

#include <dlfcn.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <climits>
#include <filesystem>
#include <map>
#include <mutex>
#include <random>

#include "../../runtime/native/pool.cc"
#include "arguments.h"
#include "checksum.h"

namespace tvmx {

using std::filesystem::path;

inline int DefaultThreads() { return std::min<Int>(default_threads(), INT_MAX); }

inline Int DefaultMemoryLimit() {
  Int stated = stated_memory_limit();
  return stated ? stated : usable_memory();
}

struct Settings {
  int threads;
  int64_t memory_limit;
  std::optional<uint64_t> seed;
};

// While it lives, this thread's kernels use that many threads of the pool.
struct Threads {
  explicit Threads(int count) { tvm_ext_pool_enter(count); }
  ~Threads() { tvm_ext_pool_leave(); }
};

// When the last holder is gone, TVM's pools free all that is not in use.
struct Lease {
  ~Lease() { ffi::Function::GetGlobalRequired("vm.builtin.memory_manager.clear")(); }
};

inline ffi::Any Call(const ffi::Function& function, const Tensors& tensors) {
  std::vector<ffi::AnyView> arguments(tensors.begin(), tensors.end());
  ffi::Any result;
  function.CallPacked(arguments.data(), arguments.size(), &result);
  return result;
}

// Fills `data` with the whole file. Earlier releases wrote no checksum under `key`.
inline void ReadChecked(const path& file, char* data, size_t bytes, const Json& entry,
                        const char* key) {
  if (!std::ifstream(file, std::ios::binary).read(data, bytes)) {
    Fail(TVMX_BAD_MODEL, file.string(), ": cannot be read");
  }
  if (entry.Has(key) && Crc32(data, bytes) != entry[key].Number()) {
    Fail(TVMX_BAD_MODEL, file.string(), ": is damaged: its checksum is wrong");
  }
}

inline void RequireSize(const path& file, size_t bytes) {
  std::error_code error;
  size_t found = std::filesystem::file_size(file, error);
  if (error) Fail(TVMX_BAD_MODEL, file.string(), ": ", error.message());
  if (found == bytes) return;
  Fail(TVMX_BAD_MODEL, file.string(), ": is damaged: it has ", found, " bytes, not ", bytes);
}

// The system loads a file once, and TVM keeps a pointer to its module in it, so models share that.
inline std::shared_ptr<ffi::Module> LoadLibrary(const path& file) {
  static std::mutex mutex;
  static std::map<path, std::weak_ptr<ffi::Module>> loaded;  // by name, which is a digest
  static bool is_prepared = false;
  std::lock_guard lock(mutex);
  if (!is_prepared) {
    // Kernels look TVM's functions up globally, even in a program that loaded us privately.
    for (const char* name : {"libtvm_ffi.so", "libtvm_runtime.so"}) {
      dlopen(name, RTLD_NOW | RTLD_GLOBAL | RTLD_NOLOAD);
    }
    if (tvm_ext_pool_install(DefaultThreads())) Fail(TVMX_INTERNAL, "TVM refused the thread pool");
    is_prepared = true;
  }
  std::shared_ptr<ffi::Module> library = loaded[file.filename()].lock();
  if (!library) library = std::make_shared<ffi::Module>(ffi::Module::LoadFromFile(file.string()));
  loaded[file.filename()] = library;
  return library;
}

// Reads the stored weights, and has the library's own kernels pack them.
class Packer {
 public:
  Packer(const path& folder, const Json& entries, ffi::Module library)
      : folder_(folder),
        entries_(entries.Items()),
        recipes_(entries.Each(RecipeOf)),
        library_(library) {
    require_order(recipes_);
  }

  Tensors Arguments(const Sizes& numbers) const {
    List<Str> names;
    Sizes own, sizes, positions;
    for (Int number : numbers) {
      if (number < 0) throw ValueError("a weight has no position");
      Str name = identity(recipes_, number);
      if (!py::is_in(name, names)) {
        names.push_back(name);
        own.push_back(number);
        sizes.push_back(BytesOf(recipes_[number].shape, TypeCalled(recipes_[number].dtype)));
        if (sizes.back() < 0) throw ValueError("a weight has an impossible shape");
      }
      positions.push_back(py::index(names, name));
    }
    Sizes places = block_places(sizes);
    std::shared_ptr<char> block = Allocate(places.back());
    Tensors distinct, arguments;
    for (auto [number, place] : py::zip_(own, places)) {
      const Recipe& recipe = recipes_[number];
      Tensor target = Over(block.get() + place, recipe.shape, TypeCalled(recipe.dtype), block);
      distinct.push_back(Make(number, target));
    }
    for (Int position : positions) arguments.push_back(distinct[position]);
    return arguments;
  }

 private:
  static Recipe RecipeOf(const Json& entry) {
    Recipe recipe{entry["dtype"].Text(), entry["shape"].Numbers()};
    if (entry.Has("stored")) return {recipe.dtype, recipe.shape, entry["stored"].Text()};
    return {recipe.dtype, recipe.shape, "", entry["kernel"].Text(), entry["inputs"].Numbers()};
  }

  Tensor Make(Int wanted, const Tensor& target) const {
    auto place = [&](Int n) {
      return n == wanted ? target : Empty(recipes_[n].shape, TypeCalled(recipes_[n].dtype));
    };
    auto read = [&](Int number) {
      path file = folder_ / recipes_[number].stored;
      Tensor result = place(number);
      RequireSize(file, BytesOf(result));
      ReadChecked(file, DataOf(result), BytesOf(result), entries_[number], "crc32");
      return result;
    };
    auto pack = [&](Int number, const Tensors& operands) {
      Tensor result = place(number);
      Call(library_->GetFunction(recipes_[number].kernel, true).value(), operands + Tensors{result});
      return result;
    };
    return made(recipes_, wanted, read, pack);
  }

  path folder_;
  List<Json> entries_;
  List<Recipe> recipes_;
  ffi::Module library_;
};

class Program {
 public:
  const List<Declared> ports;

  Program(const path& folder, const Json& entry)
      : ports(entry["inputs"].Ports()),
        checked_(entry["checked_nodes"].Texts()),
        settings_(entry["settings"].Texts()),
        copied_(entry["copied_outputs"].Numbers()) {
    path file = folder / entry["library"].Text();
    size_t bytes = entry["library_bytes"].Number();
    RequireSize(file, bytes);
    ReadChecked(file, std::vector<char>(bytes).data(), bytes, entry, "library_crc32");
    library_ = LoadLibrary(file);
    footprint_ = (*library_)->GetFunction("tvm_ext_footprint", true).value();
    Threads alone(1);
    weights_ = Packer(folder, entry["tensors"], *library_).Arguments(entry["weights"].Numbers());
  }

  Tensors Run(const Tensors& inputs, const Settings& settings) {
    Admit(inputs, settings.memory_limit);
    Tensors arguments = inputs;
    for (const std::string& name : settings_) {
      arguments.push_back(vector({name == "tvm_ext.seed" ? Seed(settings) : settings.memory_limit}));
    }
    arguments.insert(arguments.end(), weights_.begin(), weights_.end());
    // A machine whose run failed is not used again.
    ffi::Function main = IdleMachine();
    Tensors outputs;
    try {
      Threads threads(settings.threads);
      outputs = AsTensors(Call(main, arguments));
    } catch (const ffi::Error& error) {
      Explain(error.message(), inputs);
    }
    for (int64_t number : copied_) outputs.at(number) = copy_of(outputs.at(number));
    std::lock_guard lock(mutex_);
    idle_.push_back(main);
    return outputs;
  }

 private:
  void Admit(const Tensors& inputs, Int memory_limit) const {
    List<Sizes> shapes = shapes_of(inputs);
    Footprint footprint;
    Tensor result = Over(&footprint, {sizeof footprint / sizeof(double)}, TypeOf(TVMX_FLOAT64));
    footprint_(vector(bind_sizes(ports, shapes).values + Sizes{0}), result);
    try {
      require_fit(footprint, checked_);
    } catch (const SizeError& error) {
      Refuse(inputs, error.message);
    }
    require_memory(footprint, memory_limit, ports, shapes);
  }

  [[noreturn]] void Refuse(const Tensors& inputs, const std::string& reason) const {
    Fail(TVMX_BAD_INPUT, "cannot run on ", described(ports, shapes_of(inputs)), ": ", reason);
  }

  // TVM gives only text: see runtime/failures.py.
  [[noreturn]] void Explain(const std::string& message, const Tensors& inputs) const {
    size_t node = std::min(message.find("node '"), message.find("node \""));
    std::string line = message.substr(node == message.npos ? 0 : node);
    line = line.substr(0, line.find('\n'));
    if (line.find("memory limit") != line.npos || line.find("bad_alloc") != line.npos) {
      Fail(TVMX_OUT_OF_MEMORY, line);
    }
    if (node != message.npos && line.find(MISFIT) == line.npos) throw Error(line);
    Refuse(inputs, line);
  }

  static int64_t Seed(const Settings& settings) {
    if (settings.seed) return *settings.seed;
    std::random_device entropy;
    return std::uniform_int_distribution<uint64_t>()(entropy);
  }

  static Tensors AsTensors(const ffi::Any& result) {
    if (std::optional<Tensor> single = result.as<Tensor>()) return {*single};
    auto several = result.cast<ffi::Array<Tensor>>();
    return {several.begin(), several.end()};
  }

  // The `main` of a virtual machine, which keeps that machine alive.
  ffi::Function IdleMachine() {
    constexpr int kPooled = 2;  // TVM's allocator type
    std::lock_guard lock(mutex_);
    if (!idle_.empty()) {
      ffi::Function main = idle_.back();
      idle_.pop_back();
      return main;
    }
    auto machine = (*library_)->GetFunction("vm_load_executable").value()().cast<ffi::Module>();
    machine->GetFunction("vm_initialization").value()(int{kDLCPU}, 0, kPooled);
    ffi::Function main = machine->GetFunction("main").value();
    return ffi::Function::FromPacked([machine, main](ffi::PackedArgs arguments, ffi::Any* result) {
      main.CallPacked(arguments, result);
    });
  }

  std::shared_ptr<ffi::Module> library_;
  std::vector<std::string> checked_, settings_;
  Sizes copied_;
  ffi::Function footprint_;
  Tensors weights_;
  std::mutex mutex_;
  std::vector<ffi::Function> idle_;
};

}  // namespace tvmx
