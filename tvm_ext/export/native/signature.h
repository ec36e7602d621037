// A model's inputs, and the checks on what a caller passes, as ir/signature.py has them.

#pragma once

#include <tvm/ffi/extra/json.h>

#include <map>
#include <optional>

#include "tensors.h"

namespace tvmx {

// A value of the manifest. Asking for what it does not hold throws TVM's error.
struct Json {
  ffi::Any value;

  Json operator[](const char* key) const {
    return {value.cast<ffi::json::Object>().at(ffi::String(key))};
  }
  bool Has(const char* key) const { return value.cast<ffi::json::Object>().count(ffi::String(key)); }
  bool IsNull() const { return value == nullptr; }
  int64_t Number() const { return value.cast<int64_t>(); }
  std::string Text() const { return value.cast<ffi::String>(); }

  std::vector<Json> Items() const {
    std::vector<Json> items;
    for (const ffi::Any& item : value.cast<ffi::json::Array>()) items.push_back({item});
    return items;
  }
  Sizes Numbers() const {
    Sizes numbers;
    for (const Json& item : Items()) numbers.push_back(item.Number());
    return numbers;
  }
  std::vector<std::string> Texts() const {
    std::vector<std::string> texts;
    for (const Json& item : Items()) texts.push_back(item.Text());
    return texts;
  }
};

// The value of a symbolic size, and the input that gave it.
struct Bound {
  std::string symbol;
  int64_t value;
  std::string origin;
};

inline const Bound* Find(const std::vector<Bound>& bound, const std::string& symbol) {
  for (const Bound& size : bound) {
    if (size.symbol == symbol) return &size;
  }
  return nullptr;
}

struct Port {
  std::string name;
  Type type;
  bool has_rank;
  Sizes shape;                     // -1 where a size is symbolic
  std::vector<std::string> words;  // each size's name or number

  explicit Port(const Json& entry)
      : name(entry["name"].Text()),
        type(TypeCalled(entry["dtype"].Text())),
        has_rank(!entry["shape"].IsNull()) {
    if (!has_rank) return;
    for (const Json& size : entry["shape"].Items()) {
      std::optional<int64_t> fixed = size.value.as<int64_t>();
      shape.push_back(fixed.value_or(-1));
      words.push_back(fixed ? std::to_string(*fixed) : size.Text());
    }
  }

  // A symbolic size that is not among them is 0.
  Sizes ShapeWith(const std::vector<Bound>& bound) const {
    Sizes sizes = shape;
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      const Bound* size = Find(bound, words[axis]);
      if (sizes[axis] < 0) sizes[axis] = size ? size->value : 0;
    }
    return sizes;
  }
};

struct Signature {
  std::vector<Port> ports;

  Signature() = default;
  explicit Signature(const Json& entries) {
    for (const Json& entry : entries.Items()) ports.emplace_back(entry);
  }

  // The caller's inputs in order. They are copied only if their elements lie at odd addresses.
  Tensors Accept(const tvmx_tensor* inputs, size_t count) const {
    if (count && !inputs) Fail(TVMX_BAD_ARGUMENT, "inputs is null");
    Tensors tensors(ports.size());
    for (size_t n = 0; n < count; ++n) {
      if (!inputs[n].name) Fail(TVMX_BAD_INPUT, "the input at position ", n, " has no name");
      size_t position = PositionOf(inputs[n].name);
      if (tensors[position].defined()) {
        Fail(TVMX_BAD_INPUT, "input '", inputs[n].name, "' is given twice");
      }
      tensors[position] = Checked(inputs[n], ports[position]);
    }
    for (size_t n = 0; n < ports.size(); ++n) {
      if (tensors[n].defined()) continue;
      Fail(TVMX_BAD_INPUT, "no value was given for the input '", ports[n].name, "'");
    }
    return tensors;
  }

  // The symbolic sizes in order of appearance. The tensors may be only the first inputs.
  std::vector<Bound> Bind(const Tensors& tensors) const {
    std::vector<Bound> bound;
    for (size_t n = 0; n < tensors.size(); ++n) {
      const Port& port = ports.at(n);
      Sizes shape = ShapeOf(tensors[n]);
      if (!port.has_rank) continue;
      if (shape.size() != port.shape.size()) Misfit(port, shape);
      for (size_t axis = 0; axis < shape.size(); ++axis) {
        if (port.shape[axis] >= 0) {
          if (shape[axis] != port.shape[axis]) Misfit(port, shape);
        } else if (const Bound* known = Find(bound, port.words[axis])) {
          if (shape[axis] == known->value) continue;
          Misfit(port, shape, ", and ", known->symbol, " is ", known->value, " in input '",
                 known->origin, "'");
        } else {
          bound.push_back({port.words[axis], shape[axis], port.name});
        }
      }
    }
    return bound;
  }

  std::string Describe(const Tensors& tensors) const {
    std::string text;
    for (size_t n = 0; n < tensors.size(); ++n) {
      text += (n ? ", " : "") + ports[n].name + ": " + ports[n].type.name;
      text += Listed(tensors[n].shape());
    }
    return text;
  }

 private:
  size_t PositionOf(const char* name) const {
    std::vector<std::string> names;
    for (const Port& port : ports) {
      if (port.name == name) return names.size();
      names.push_back("'" + port.name + "'");
    }
    Fail(TVMX_BAD_INPUT, "the model has no input called '", name, "': it has ", Listed(names));
  }

  static Tensor Checked(const tvmx_tensor& input, const Port& port) {
    constexpr int kMaxRank = 64;
    auto refuse = [&](const auto&... parts) {
      Fail(TVMX_BAD_INPUT, "input '", port.name, "' ", parts...);
    };
    if (input.type != port.type.code) {
      refuse("is ", TypeOf(input.type).name, ", but the model takes ", port.type.name);
    }
    if (input.rank < 0 || input.rank > kMaxRank) refuse("has a rank of ", input.rank);
    if (input.rank && !input.shape) refuse("has no shape");
    Sizes shape(input.shape, input.shape + input.rank);
    size_t bytes = BytesOf(shape, port.type);
    if (bytes == SIZE_MAX) refuse("has the impossible shape ", Listed(shape));
    if (bytes != input.bytes) {
      refuse("has ", input.bytes, " bytes, but its shape ", Listed(shape), " needs ", bytes);
    }
    if (bytes && !input.data) refuse("has no data");
    bool is_usable = bytes && reinterpret_cast<uintptr_t>(input.data) % port.type.size == 0;
    return is_usable ? Over(input.data, shape, port.type) : Copy(input.data, shape, port.type);
  }

  template <typename... Parts>
  [[noreturn]] static void Misfit(const Port& port, const Sizes& shape, const Parts&... more) {
    Fail(TVMX_BAD_INPUT, "input '", port.name, "' has shape ", Listed(shape),
         ", but the model takes ", Listed(port.words), more...);
  }
};

}  // namespace tvmx
