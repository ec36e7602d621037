// Takes a caller's tensors. What is checked here can go wrong only in C.

#pragma once

#include "manifest.h"

namespace tvmx {

// It is copied only if its elements lie at odd addresses.
inline Tensor Accepted(const tvmx_tensor& input, const Declared& port) {
  constexpr int kMaxRank = 64;
  auto refuse = [&](const auto&... parts) {
    Fail(TVMX_BAD_INPUT, "input '", port.name, "' ", parts...);
  };
  Type type = TypeOf(input.type);
  require_type(port, type.name);
  if (input.rank < 0 || input.rank > kMaxRank) refuse("has a rank of ", input.rank);
  if (input.rank && !input.shape) refuse("has no shape");
  Sizes shape(input.shape, input.shape + input.rank);
  size_t bytes = BytesOf(shape, type);
  if (bytes == SIZE_MAX) refuse("has the impossible shape ", listed(shape));
  if (bytes != input.bytes) {
    refuse("has ", input.bytes, " bytes, but its shape ", listed(shape), " needs ", bytes);
  }
  if (bytes && !input.data) refuse("has no data");
  bool is_usable = bytes && reinterpret_cast<uintptr_t>(input.data) % type.size == 0;
  return is_usable ? Over(input.data, shape, type) : Copy(input.data, shape, type);
}

// The inputs in the order of the ports.
inline Tensors Accepted(const tvmx_tensor* inputs, size_t count, const List<Declared>& ports) {
  if (count && !inputs) Fail(TVMX_BAD_ARGUMENT, "inputs is null");
  List<Str> given, names;
  for (size_t n = 0; n < count; ++n) {
    if (!inputs[n].name) Fail(TVMX_BAD_INPUT, "the input at position ", n, " has no name");
    Str name = inputs[n].name;
    if (py::is_in(name, given)) Fail(TVMX_BAD_INPUT, "input '", name, "' is given twice");
    given.push_back(name);
  }
  for (const Declared& port : ports) names.push_back(port.name);
  require_known(given, names);
  require_all(given, ports);
  Tensors tensors;
  for (const Declared& port : ports) {
    tensors.push_back(Accepted(inputs[py::index(given, port.name)], port));
  }
  return tensors;
}

}  // namespace tvmx
