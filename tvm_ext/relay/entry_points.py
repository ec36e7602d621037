"""The C++ at the root of an exported library.

Scripts call `library["default"](device)` on what an RPC session loaded, so that function has to be
in the library itself. The source has no includes, since a server compiles a `.tar` without TVM's.
It follows `native/forwarding.cc`, and like that leaves no symbol of TVM's undefined.
It only starts the machine, with the settings of `runtime.vm`, which then drives it.
"""

import json
import string

from tvm_ext.relay import manifest
from tvm_ext.runtime import building, vm

_SOURCE = string.Template(r"""
struct Value {  // TVMFFIAny, whose layout and type numbers are stable
  int type, padding;
  union { long long integer; const void* pointer; int device[2]; };
};
struct Header {  // TVMFFIObject, which a handle points to
  unsigned long long references;
  int type, padding;
  void (*destroy)(const void* self, int flags);
};
enum { INTEGER = 1, DEVICE = 6, STRING = 8, FUNCTION = 68, MODULE = 73, CPU = 1 };
enum { POOLED = $pooled, STRONG_AND_WEAK = 3 };

#define EXPORT extern "C" __attribute__((visibility("default")))
extern "C" {
FILLED_IN int (*__TVMFFIEnvModLookupFromImports)(void* library, const char* name, void** found) = 0;
FILLED_IN int (*__TVMFFIFunctionCall)(const void* function, Value*, int count, Value* result) = 0;
FILLED_IN void* __tvm_ffi__library_ctx = 0;
}

static Value integer(int number) {
  Value value = {INTEGER, 0, {number}};
  return value;
}

static Value pointer(int type, const void* address) {
  Value value = {type, 0, {0}};
  value.pointer = address;
  return value;
}

static int call(const char* name, Value* arguments, int count, Value* result) {
  void* function;
  if (__TVMFFIEnvModLookupFromImports(__tvm_ffi__library_ctx, name, &function)) return -1;
  return __TVMFFIFunctionCall(function, arguments, count, result);
}

EXPORT int __tvm_ffi_$manifest_function(void*, Value*, int, Value* result) {
  Value text = pointer(STRING, $manifest);
  return call("ffi.String", &text, 1, result);
}

// The library imports the bytecode, so the bytecode's machine has to be shown the kernels.
EXPORT int __tvm_ffi_vm_load_executable(void*, Value*, int, Value* machine) {
  // The context is this library's module, whose header follows its pointer to virtual functions.
  const Header* library = (const Header*)((void**)__tvm_ffi__library_ctx + 1);
  if (library->type != MODULE) {
    __TVMFFIErrorSetRaisedFromCStr("RuntimeError", "the library is for another release of TVM");
    return -1;
  }
  if (call("vm_load_executable", 0, 0, machine)) return -1;
  Value modules[] = {*machine, pointer(MODULE, library)}, nothing = {};
  return call("ffi.ModuleImportModule", modules, 2, &nothing);
}

EXPORT int __tvm_ffi_$name(void*, Value* given, int count, Value* machine) {
  const int kinds[] = {$kinds}, length = sizeof kinds / sizeof *kinds;
  if (count != 1 || given->type != DEVICE || given->device[0] != kinds[0]) {
    __TVMFFIErrorSetRaisedFromCStr("ValueError", "the model was compiled for one $device device");
    return -1;
  }
  Value devices[3 * length], start = {}, nothing = {};
  for (int n = 0; n < length; ++n) {
    devices[3 * n] = integer(kinds[n]);
    devices[3 * n + 1] = integer(kinds[n] == CPU ? 0 : given->device[1]);
    devices[3 * n + 2] = integer(POOLED);
  }
  if (__tvm_ffi_vm_load_executable(0, 0, 0, machine)) return -1;
  Value wanted[] = {*machine, pointer(STRING, "vm_initialization"), integer(0)};
  if (call("ffi.ModuleGetFunction", wanted, 3, &start)) return -1;
  int status = __TVMFFIFunctionCall(start.pointer, devices, 3 * length, &nothing);
  // The machine made the function for this call, so no other reference to it exists.
  ((const Header*)start.pointer)->destroy(start.pointer, STRONG_AND_WEAK);
  return status;
}
""")


def source(about: manifest.Manifest) -> str:
    return building.FORWARDING.read_text() + _SOURCE.substitute(
        name=about.name,
        manifest_function=manifest.FUNCTION,
        # ASCII in quotes reads the same in both languages, once it can hold no trigraph.
        manifest=json.dumps(about.text()).replace("?", r"\?"),
        kinds=", ".join(str(vm.device_code(name)) for name in vm.devices(about.platform.device)),
        pooled=vm.POOLED,
        device=about.platform.device,
    )
