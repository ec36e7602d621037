// Element types, and tensors in this process's memory. The functions in lower case are those of
// runtime_rules/basic_tensors.py.

#pragma once

#include <sys/mman.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "errors.h"

namespace tvmx {

namespace ffi = tvm::ffi;
using ffi::Tensor;
using Sizes = List<Int>;
using Tensors = List<Tensor>;

struct Type {
  tvmx_type code;
  const char* name;
  size_t size;

  DLDataType ForTvm() const { return ffi::StringToDLDataType(name); }
};

constexpr Type kUnknown{TVMX_UNKNOWN, "unknown", 0};
constexpr Type kTypes[] = {
    {TVMX_FLOAT32, "float32", 4},   {TVMX_FLOAT64, "float64", 8}, {TVMX_FLOAT16, "float16", 2},
    {TVMX_BFLOAT16, "bfloat16", 2}, {TVMX_INT8, "int8", 1},       {TVMX_INT16, "int16", 2},
    {TVMX_INT32, "int32", 4},       {TVMX_INT64, "int64", 8},     {TVMX_UINT8, "uint8", 1},
    {TVMX_UINT16, "uint16", 2},     {TVMX_UINT32, "uint32", 4},   {TVMX_UINT64, "uint64", 8},
    {TVMX_BOOL, "bool", 1}};

inline Type TypeOf(tvmx_type code) {
  for (const Type& type : kTypes) {
    if (type.code == code) return type;
  }
  return kUnknown;
}

inline Type TypeCalled(const std::string& name) {
  for (const Type& type : kTypes) {
    if (name == type.name) return type;
  }
  return kUnknown;
}

inline Type TypeOf(const Tensor& tensor) {
  return TypeCalled(ffi::DLDataTypeToString(tensor.dtype()));
}

inline Sizes shape_of(const Tensor& tensor) { return {tensor.shape().begin(), tensor.shape().end()}; }

inline List<Sizes> shapes_of(const Tensors& tensors) {
  List<Sizes> shapes;
  for (const Tensor& tensor : tensors) shapes.push_back(shape_of(tensor));
  return shapes;
}

inline char* DataOf(const Tensor& tensor) {
  return static_cast<char*>(tensor.data_ptr()) + tensor.GetDLTensorPtr()->byte_offset;
}

inline size_t BytesOf(const Tensor& tensor) { return ffi::GetDataSize(*tensor.GetDLTensorPtr()); }

// SIZE_MAX if a size is negative, or the product overflows.
inline size_t BytesOf(const Sizes& shape, const Type& type) {
  size_t bytes = type.size;
  for (int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) return SIZE_MAX;
  }
  return bytes;
}

constexpr size_t kCacheLine = 64, kHugePage = size_t{2} << 20;

inline std::shared_ptr<char> Allocate(size_t bytes) {
  void* memory = nullptr;
  bool is_large = bytes >= 2 * kHugePage;
  if (posix_memalign(&memory, is_large ? kHugePage : kCacheLine, std::max(bytes, kCacheLine))) {
    throw std::bad_alloc();
  }
  if (is_large) madvise(memory, bytes, MADV_HUGEPAGE);
  return {static_cast<char*>(memory), std::free};
}

// A tensor at `data`, which keeps `owner` alive.
inline Tensor Over(const void* data, const Sizes& shape, const Type& type,
                   std::shared_ptr<char> owner = nullptr) {
  struct Borrowing {
    void* data;
    std::shared_ptr<char> owner;
    void AllocData(DLTensor* tensor) { tensor->data = data; }
    void FreeData(DLTensor*) {}
  };
  return Tensor::FromNDAlloc(Borrowing{const_cast<void*>(data), std::move(owner)},
                             ffi::ShapeView(shape.data(), shape.size()), type.ForTvm(),
                             {kDLCPU, 0});
}

inline Tensor Empty(const Sizes& shape, const Type& type) {
  std::shared_ptr<char> memory = Allocate(BytesOf(shape, type));
  return Over(memory.get(), shape, type, memory);
}

inline Tensor zeros(const Sizes& shape, const Str& dtype) {
  Tensor tensor = Empty(shape, TypeCalled(dtype));
  std::memset(DataOf(tensor), 0, BytesOf(tensor));
  return tensor;
}

inline Tensors placeholders(Int count) { return Tensors(count); }

inline Tensor with_room(const Tensor& tensor, Int axis, Int length) {
  Sizes shape = shape_of(tensor);
  Int held = std::exchange(shape.at(axis), length);
  size_t bytes = std::max(BytesOf(shape, TypeOf(tensor)), kCacheLine);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    Fail(TVMX_OUT_OF_MEMORY, "a cache of the length ", length, " needs ", amount(bytes),
         ", which is too much");
  }
  char* start = static_cast<char*>(memory);
  size_t step = BytesOf({shape.begin() + axis + 1, shape.end()}, TypeOf(tensor));
  for (size_t row = 0; row * held * step < BytesOf(tensor); ++row) {
    std::memcpy(start + row * length * step, DataOf(tensor) + row * held * step, held * step);
  }
  return Over(memory, shape, TypeOf(tensor), {start, [bytes](char* at) { munmap(at, bytes); }});
}

inline Tensor Copy(const void* data, const Sizes& shape, const Type& type) {
  Tensor tensor = Empty(shape, type);
  if (size_t bytes = BytesOf(tensor)) std::memcpy(DataOf(tensor), data, bytes);
  return tensor;
}

inline Tensor copy_of(const Tensor& tensor) {
  return Copy(DataOf(tensor), shape_of(tensor), TypeOf(tensor));
}

inline Tensor vector(const Sizes& values) {
  return Copy(values.data(), {static_cast<int64_t>(values.size())}, TypeOf(TVMX_INT64));
}

// A copy of `count` positions along `axis`. Those past the end repeat the last.
inline Tensor cut(const Tensor& tensor, int axis, int64_t first, int64_t count) {
  Sizes shape = shape_of(tensor);
  int64_t length = std::exchange(shape[axis], count);
  Tensor part = Empty(shape, TypeOf(tensor));
  size_t step = BytesOf({shape.begin() + axis + 1, shape.end()}, TypeOf(tensor));
  int64_t inside = std::clamp<int64_t>(length - first, 0, count);
  const char* row = DataOf(tensor);
  for (char *to = DataOf(part), *end = to + BytesOf(part); to < end; row += length * step) {
    if (inside) to = std::copy_n(row + first * step, inside * step, to);
    for (int64_t n = inside; n < count; ++n) to = std::copy_n(row + (length - 1) * step, step, to);
  }
  return part;
}

}  // namespace tvmx
