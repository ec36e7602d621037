// A recorded run: kernels with their arguments, called in order without the virtual machine.
// `runtime/reruns.py` records them.

#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

namespace rerun {

// Each step is a count, and then that many values: a function and its arguments. Or the values are
// a count of bytes and two tensors, which must still be equal for the rest to hold.
struct Steps {
  int32_t count;
  TVMFFIAny values[1];
};

inline const void* Data(const TVMFFIAny& tensor) {
  const DLTensor* own = TVMFFITensorGetDLTensorPtr(tensor.v_obj);
  return static_cast<const char*>(own->data) + own->byte_offset;
}

// Gives whether it got to the end.
inline int Run(void* self, const TVMFFIAny*, int32_t, TVMFFIAny* result) {
  Steps& steps = *static_cast<Steps*>(self);
  result->type_index = kTVMFFIBool;
  result->zero_padding = 0;
  result->v_int64 = 0;
  for (TVMFFIAny* at = steps.values; at < steps.values + steps.count; at += 1 + at->v_int64) {
    if (at[1].type_index == kTVMFFIInt) {
      if (memcmp(Data(at[2]), Data(at[3]), at[1].v_int64)) return 0;
      continue;
    }
    TVMFFIAny nothing{};
    if (int failed = TVMFFIFunctionCall(at[1].v_obj, at + 2, at->v_int64 - 1, &nothing)) {
      return failed;
    }
  }
  result->v_int64 = 1;
  return 0;
}

// Gives the function that runs these steps. The caller keeps the objects among them alive.
inline int Make(void*, const TVMFFIAny* values, int32_t count, TVMFFIAny* result) {
  auto* steps = static_cast<Steps*>(malloc(sizeof(Steps) + count * sizeof(TVMFFIAny)));
  if (!steps) return TVMFFIErrorSetRaisedFromCStr("MemoryError", ""), -1;
  steps->count = count;
  memcpy(steps->values, values, count * sizeof(TVMFFIAny));
  TVMFFIObjectHandle function = nullptr;
  if (TVMFFIFunctionCreate(steps, Run, free, &function)) return -1;
  result->type_index = kTVMFFIFunction;
  result->zero_padding = 0;
  result->v_obj = static_cast<TVMFFIObject*>(function);
  return 0;
}

inline int Register() {
  const char* text = "tvm_ext.rerun";
  TVMFFIByteArray name{text, strlen(text)};
  TVMFFIObjectHandle function = nullptr;
  return TVMFFIFunctionCreate(nullptr, Make, nullptr, &function) ||
         TVMFFIFunctionSetGlobal(&name, function, /*allow_override=*/1);
}

}  // namespace rerun
