// What errors.py has for the rules: each kind of error is a status here.

#pragma once

#include <iomanip>

#include "../project/tvmx.h"
#include "python.h"

namespace tvmx {

struct Failure {
  tvmx_status status;
  Str message;
};

template <tvmx_status kStatus>
struct FailureWith : Failure {
  explicit FailureWith(const Str& message) : Failure{kStatus, message} {}
};

using Error = FailureWith<TVMX_BAD_INPUT>;
using OutOfOrder = FailureWith<TVMX_BAD_ARGUMENT>;
using OverMemoryLimit = FailureWith<TVMX_OUT_OF_MEMORY>;
struct SizeError : Error {
  using Error::Error;
};

template <typename... Parts>
[[noreturn]] void Fail(tvmx_status status, const Parts&... parts) {
  throw Failure{status, py::str_(parts...)};
}

inline Str choices(const Str&, const List<Str>& known) {
  return known.empty() ? "(known: none)" : "(known: '" + py::join("', '", known) + "')";
}

inline Str amount(double bytes) { return py::str_(std::fixed, std::setprecision(0), bytes, " bytes"); }

}  // namespace tvmx
