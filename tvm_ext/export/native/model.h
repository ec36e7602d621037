// An exported model: its manifest, its settings, and its parts.

#pragma once

#include <atomic>
#include <deque>

#include "processor.h"
#include "state.h"
#include "stream.h"

namespace tvmx {

constexpr int kFormatVersion = TVMX_FORMAT_VERSION;

// Reports whatever goes wrong in `load` as a fault of the folder.
template <typename Load>
auto Loading(const path& folder, Load load) {
  try {
    return load();
  } catch (const ffi::Error& error) {
    Fail(TVMX_BAD_MODEL, folder.string(), ": cannot be loaded: ", error.message());
  } catch (const std::logic_error& error) {
    Fail(TVMX_BAD_MODEL, folder.string(), ": is damaged: ", error.what());
  }
}

// Ports as the caller sees them. It points into them.
struct Described : tvmx_list {
  std::vector<tvmx_tensor> entries;

  explicit Described(const List<Declared>& ports) {
    for (const Declared& port : ports) {
      int rank = port.has_rank ? port.sizes.size() : -1;
      tvmx_type type = TypeCalled(port.dtype).code;
      entries.push_back({port.name.c_str(), type, rank, port.sizes.data(), nullptr, 0});
    }
    count = entries.size();
    tensors = entries.data();
  }
};

class Model {
  const path folder_;
  const Json manifest_;

 public:
  const std::shared_ptr<Lease> lease = std::make_shared<Lease>();
  const List<Declared> inputs = manifest_["inputs"].Ports(), outputs = manifest_["outputs"].Ports();
  const Described described_inputs{inputs}, described_outputs{outputs};

  explicit Model(const path& folder)
      : folder_(std::filesystem::absolute(folder)), manifest_(Manifest(folder)) {
    // A state's step has weights of its own, and may be all that a program runs.
    if (!manifest_.Has("state")) LoadPrograms();
  }

  Settings settings() {
    std::lock_guard lock(mutex_);
    return settings_;
  }

  template <typename Value>
  void Set(Value Settings::*setting, Value value) {
    std::lock_guard lock(mutex_);
    settings_.*setting = value;
  }

  Tensors Run(const Tensors& tensors) {
    if (!has_programs_) LoadPrograms();
    return ProgramFor(tensors).Run(tensors, settings());
  }

  Stepping& stepping() {
    std::lock_guard lock(loading_);
    if (!manifest_.Has("state")) Fail(TVMX_BAD_ARGUMENT, "the model keeps no state: export it with --state");
    if (!stepping_) Loading(folder_, [&] { stepping_.emplace(folder_, manifest_["state"]); });
    return *stepping_;
  }

  // The parts hold weights of their own, so they are loaded on first use.
  Streaming& streaming() {
    std::lock_guard lock(loading_);
    if (!manifest_.Has("stream")) {
      Fail(TVMX_BAD_ARGUMENT, "the model cannot stream: export it with --stream");
    }
    if (!streaming_) Loading(folder_, [&] { streaming_.emplace(folder_, manifest_["stream"]); });
    return *streaming_;
  }

 private:
  void LoadPrograms() {
    std::lock_guard lock(loading_);
    Loading(folder_, [&] {
      std::vector<Json> entries = manifest_["programs"].Items();
      while (programs_.size() < entries.size()) {
        programs_.emplace_back(folder_, entries[programs_.size()]);
      }
    });
    has_programs_ = true;
  }

  static Json Manifest(const path& folder) {
    std::ifstream file(folder / "manifest.json");
    if (!file) Fail(TVMX_BAD_MODEL, folder.string(), ": is not a model: it has no manifest.json");
    Json manifest{ffi::json::Parse(std::string(std::istreambuf_iterator<char>(file), {}))};
    auto refuse = [&](const auto&... parts) {
      Fail(TVMX_BAD_MODEL, folder.string(), ": ", parts...);
    };
    if (manifest["format"].Text() != "tvm-ext export") refuse("is not an exported model");
    if (int64_t version = manifest["version"].Number(); version > kFormatVersion) {
      refuse("has format version ", version, ", and this library reads up to ", kFormatVersion);
    }
    if (std::string needed = manifest["tvm"].Text(); needed != TVMX_TVM) {
      refuse("was compiled with TVM ", needed, ", and this library has ", TVMX_TVM);
    }
    try {
      Processor needed{manifest["architecture"].Text(), manifest["features"].Texts()};
      require_cover(needed, ThisProcessor(), "this machine");
    } catch (const Failure& misfit) {
      refuse(misfit.message);
    }
    return manifest;
  }

  // A model that cannot keep its sizes symbolic has a program for each set of them.
  Program& ProgramFor(const Tensors& tensors) {
    for (size_t n = 0; n + 1 < programs_.size(); ++n) {
      try {
        bind_sizes(programs_[n].ports, shapes_of(tensors));
        return programs_[n];
      } catch (const Failure&) {
        // The last program reports the misfit.
      }
    }
    return programs_.at(programs_.size() - 1);
  }

  std::deque<Program> programs_;
  std::atomic<bool> has_programs_ = false;
  std::optional<Stepping> stepping_;
  std::optional<Streaming> streaming_;
  std::mutex mutex_, loading_;
  Settings settings_{DefaultThreads(), DefaultMemoryLimit(), std::nullopt};
};

}  // namespace tvmx
