// The part of OpenCL 1.2 that the runtime uses, bound when first needed. Building therefore takes
// neither OpenCL's headers nor its library.
#pragma once
#include <dlfcn.h>
#include <tvm/ffi/error.h>

#include <cstdint>
#include <string>

namespace tvm_ext::cl {

using Handle = void*;
using Status = int32_t;

struct ImageFormat {
  uint32_t order, type;
};
struct ImageDescription {
  uint32_t type;
  size_t width, height, depth, layers, row_pitch, slice_pitch;
  uint32_t mip_levels, samples;
  Handle buffer;
};

constexpr uint64_t kCpu = 2, kGpu = 4, kAnyDevice = 0xFFFFFFFF, kReadWrite = 1;
constexpr uint32_t kComputeUnits = 0x1002, kMaxGroupSize = 0x1004, kMaxAllocation = 0x1010,
                   kImageWidth = 0x1011, kImageHeight = 0x1012, kGlobalMemory = 0x101F,
                   kLocalMemory = 0x1023, kName = 0x102B, kDriverVersion = 0x102D, kType = 0x1000,
                   kVersion = 0x102F, kExtensions = 0x1030, kImageLayers = 0x1041,
                   kBinarySizes = 0x1165, kBinaries = 0x1166, kBuildLog = 0x1183, kRgba = 0x10B5,
                   kHalf = 0x10DD, kFloat = 0x10DE, kImageArray = 0x10F3,
                   kKernelGroupSize = 0x11B0, kKernelLocalMemory = 0x11B2;

// Null if there is no OpenCL loader. One that is preloaded, as by Oclgrind, comes first.
inline void* Find(const char* name) {
  static void* library = dlopen("libOpenCL.so.1", RTLD_NOW);
  void* preloaded = dlsym(RTLD_DEFAULT, name);
  return preloaded || !library ? preloaded : dlsym(library, name);
}

template <typename Signature>
struct Entry;
template <typename Result, typename... Arguments>
struct Entry<Result(Arguments...)> {
  const char* name;
  Result (*address)(Arguments...) = reinterpret_cast<Result (*)(Arguments...)>(Find(name));
  Result operator()(Arguments... arguments) const { return address(arguments...); }
};

// Commands end in a wait list and an event, which one in-order queue has no use for.
#define TVM_EXT_EVENTS uint32_t, const Handle*, Handle*
using Sizes = const size_t*;

struct Api {
  Entry<Status(uint32_t, Handle*, uint32_t*)> platforms{"clGetPlatformIDs"};
  Entry<Status(Handle, uint64_t, uint32_t, Handle*, uint32_t*)> devices{"clGetDeviceIDs"};
  Entry<Status(Handle, uint32_t, size_t, void*, size_t*)> device_info{"clGetDeviceInfo"},
      program_info{"clGetProgramInfo"};
  Entry<Handle(void*, uint32_t, const Handle*, void*, void*, Status*)> context{"clCreateContext"};
  Entry<Handle(Handle, Handle, uint64_t, Status*)> queue{"clCreateCommandQueue"};
  Entry<Handle(Handle, uint64_t, size_t, void*, Status*)> buffer{"clCreateBuffer"};
  Entry<Handle(Handle, uint64_t, const ImageFormat*, const ImageDescription*, void*, Status*)>
      image{"clCreateImage"};
  Entry<Status(Handle, Handle, uint32_t, size_t, size_t, void*, TVM_EXT_EVENTS)> read{
      "clEnqueueReadBuffer"},
      write{"clEnqueueWriteBuffer"};
  Entry<Status(Handle, Handle, uint32_t, Sizes, Sizes, size_t, size_t, void*, TVM_EXT_EVENTS)>
      read_image{"clEnqueueReadImage"}, write_image{"clEnqueueWriteImage"};
  Entry<Status(Handle, Handle, Handle, size_t, size_t, size_t, TVM_EXT_EVENTS)> copy{
      "clEnqueueCopyBuffer"};
  Entry<Handle(Handle, uint32_t, const char**, Sizes, Status*)> from_source{
      "clCreateProgramWithSource"};
  Entry<Handle(Handle, uint32_t, const Handle*, Sizes, const char**, Status*, Status*)> from_binary{
      "clCreateProgramWithBinary"};
  Entry<Status(Handle, uint32_t, const Handle*, const char*, void*, void*)> build{"clBuildProgram"};
  Entry<Status(Handle, Handle, uint32_t, size_t, void*, size_t*)> build_info{
      "clGetProgramBuildInfo"},
      kernel_info{"clGetKernelWorkGroupInfo"};
  Entry<Handle(Handle, const char*, Status*)> kernel{"clCreateKernel"};
  Entry<Status(Handle, uint32_t, size_t, const void*)> set_argument{"clSetKernelArg"};
  Entry<Status(Handle, Handle, uint32_t, Sizes, Sizes, Sizes, TVM_EXT_EVENTS)> launch{
      "clEnqueueNDRangeKernel"};
  Entry<Status(Handle)> finish{"clFinish"}, release_memory{"clReleaseMemObject"},
      release_program{"clReleaseProgram"}, release_kernel{"clReleaseKernel"};
};

inline const Api& api() {
  static const Api instance;
  return instance;
}

inline void Check(Status status, const std::string& doing) {
  if (status == 0) return;
  const bool exhausted = status == -4 || status == -5 || status == -6 || status == -61;
  const char* reason = exhausted       ? "the device is out of memory or resources"
                       : status == -40 ? "the image is too large for the device"
                       : status == -54 ? "the device cannot run work-groups this large"
                                       : "the driver refused";
  TVM_FFI_THROW(RuntimeError) << "OpenCL: " << doing << " failed: " << reason << " (status "
                              << status << ")";
}

}  // namespace tvm_ext::cl
