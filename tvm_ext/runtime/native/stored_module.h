// A device module as TVM stores it: a format, a table of functions, and the code.
#pragma once
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/module.h>

#include <cstring>
#include <string>
#include <vector>

namespace tvm_ext {

namespace ffi = tvm::ffi;

struct Signature {
  std::string name;
  std::vector<DLDataType> arguments;
  std::vector<std::string> launch_tags;  // such as "blockIdx.x", for the values after the arguments
  std::vector<int32_t> extra_tags;
};

// A count is 64 bits and comes before what it counts.
struct Writer {
  std::string bytes;

  template <typename Plain>
  void operator()(const Plain& value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  void operator()(const std::string& text) {
    (*this)(uint64_t{text.size()});
    bytes += text;
  }
  void operator()(const Signature& x) {
    (*this)(x.name), (*this)(x.name);  // the table's key, then the function's own
    (*this)(x.arguments), (*this)(x.launch_tags), (*this)(x.extra_tags);
  }
  template <typename Item>
  void operator()(const std::vector<Item>& items) {
    (*this)(uint64_t{items.size()});
    for (const Item& item : items) (*this)(item);
  }
};

struct Reader {
  std::string_view bytes;

  std::string_view Take(uint64_t count) {
    if (count > bytes.size()) TVM_FFI_THROW(ValueError) << "a device module is cut short";
    const std::string_view taken = bytes.substr(0, count);
    bytes.remove_prefix(count);
    return taken;
  }
  uint64_t Count() {
    uint64_t count;
    (*this)(count);
    return count;
  }
  template <typename Plain>
  void operator()(Plain& value) {
    std::memcpy(&value, Take(sizeof value).data(), sizeof value);
  }
  void operator()(std::string& text) { text = Take(Count()); }
  void operator()(Signature& x) {
    (*this)(x.name), Take(Count());
    (*this)(x.arguments), (*this)(x.launch_tags), (*this)(x.extra_tags);
  }
  template <typename Item>
  void operator()(std::vector<Item>& items) {
    for (uint64_t count = Count(); count > 0; --count) (*this)(items.emplace_back());
  }
};

// The fields of TVM's FunctionInfoObj, which its wheel has no header for.
struct FunctionInfo : ffi::Object {
  ffi::String name;
  ffi::Array<DLDataType> arguments;
  ffi::Array<ffi::String> launch_tags;
  ffi::Array<int32_t> extra_tags;
};

// Can be saved and inspected. A subclass may also run.
class StoredModule : public ffi::ModuleObj {
 public:
  StoredModule(std::string kind, const ffi::Bytes& saved) : kind_(std::move(kind)) {
    Reader read{{saved.data(), saved.size()}};
    read(format), read(functions), read(code);
  }

  StoredModule(std::string kind, const ffi::Bytes& code, const ffi::String& format,
               const ffi::Map<ffi::String, ffi::ObjectRef>& table)
      : format(format), code(code.data(), code.size()), kind_(std::move(kind)) {
    for (const auto& [name, entry] : table) {
      const auto& info = *static_cast<const FunctionInfo*>(entry.get());
      Signature& signature = functions.emplace_back(Signature{name});
      for (DLDataType type : info.arguments) signature.arguments.push_back(type);
      for (ffi::String tag : info.launch_tags) signature.launch_tags.push_back(tag);
      for (int32_t tag : info.extra_tags) signature.extra_tags.push_back(tag);
    }
  }

  const char* kind() const final { return kind_.c_str(); }
  int GetPropertyMask() const override { return ffi::Module::kBinarySerializable; }
  ffi::Optional<ffi::Function> GetFunction(const ffi::String&) override { return std::nullopt; }
  ffi::String InspectSource(const ffi::String&) const final { return code; }

  ffi::Bytes SaveToBytes() const final {
    Writer write;
    write(format), write(functions), write(code);
    return ffi::Bytes(write.bytes);
  }

  std::string format, code;
  std::vector<Signature> functions;

 private:
  std::string kind_;
};

}  // namespace tvm_ext
