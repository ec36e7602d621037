// Defines, inside a model's library, the functions of TVM's FFI that its code calls by name.
//
// Android's loader refuses a library with undefined symbols, and does not show it those of the
// app that loads it. These go through the pointers that TVM fills in on loading instead.
// There are no includes, since a server may compile this without TVM's headers.

#define FILLED_IN __attribute__((weak, visibility("default")))
#define PRIVATE __attribute__((visibility("hidden")))

extern "C" {

FILLED_IN void (*__TVMFFIErrorSetRaisedFromCStr)(const char* kind, const char* message) = 0;

PRIVATE void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message) {
  __TVMFFIErrorSetRaisedFromCStr(kind, message);
}

PRIVATE void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int count) {
  char message[4096];
  unsigned length = 0;
  for (int n = 0; n < count; ++n) {
    for (const char* at = parts[n]; at && *at && length + 1 < sizeof message; ++at) {
      message[length++] = *at;
    }
  }
  message[length] = 0;
  __TVMFFIErrorSetRaisedFromCStr(kind, message);
}

}  // extern "C"
