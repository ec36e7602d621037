// Reads manifest.json.

#pragma once

#include <tvm/ffi/extra/json.h>

#include <optional>

#include "system.h"
#include "tensors.h"
// export/translating.py writes this from runtime_rules/, which builds on the headers above.
#include "rules.h"

namespace tvmx {

// A value of the manifest. Asking for what it does not hold throws TVM's error.
struct Json {
  ffi::Any value;

  Json operator[](const char* key) const {
    return {value.cast<ffi::json::Object>().at(ffi::String(key))};
  }
  bool Has(const char* key) const {
    return value.cast<ffi::json::Object>().count(ffi::String(key)) && (*this)[key].value != nullptr;
  }
  Int Number() const { return value.cast<Int>(); }
  Str Text() const { return value.cast<ffi::String>(); }

  Declared Port() const {
    const Json& self = *this;
    Declared port{self["name"].Text(), self["dtype"].Text(), Has("shape")};
    for (const Json& size : port.has_rank ? self["shape"].Items() : List<Json>()) {
      std::optional<Int> fixed = size.value.as<Int>();
      port.sizes.push_back(fixed.value_or(-1));
      port.words.push_back(fixed ? py::str_(*fixed) : size.Text());
    }
    return port;
  }

  template <typename Read>
  auto Each(Read read) const {
    List<std::invoke_result_t<Read, const Json&>> items;
    for (const ffi::Any& item : value.cast<ffi::json::Array>()) {
      items.push_back(std::invoke(read, Json{item}));
    }
    return items;
  }
  List<Json> Items() const { return Each([](const Json& item) { return item; }); }
  Sizes Numbers() const { return Each(&Json::Number); }
  List<Str> Texts() const { return Each(&Json::Text); }
  List<Declared> Ports() const { return Each(&Json::Port); }
};

}  // namespace tvmx
