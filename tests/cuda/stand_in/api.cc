// The calls of CUDA's driver and runtime that TVM makes, for tests. Kernels run on the CPU, from their PTX.
//
// These variables of the environment describe the machine, and are read at each call:
// STAND_IN_DEVICES (2), STAND_IN_CAPABILITY (90), STAND_IN_MEMORY (8 GiB), STAND_IN_DRIVER (13000).
// STAND_IN_BLOCKS is the most blocks of a launch that are run.
#include <chrono>
#include <cstdio>
#include <mutex>

#include "launch.h"
#include "streams.h"

#define API extern "C" __attribute__((visibility("default"))) int

namespace {

using Graph = std::vector<Work>;
using Clock = std::chrono::steady_clock;

constexpr int kNotReady = 600;

struct Event {
  int device;
  Point point;
  std::shared_ptr<Clock::time_point> time;
};

struct State {
  std::mutex lock;
  DeviceMemory memory;
  Streams streams;
  std::map<Bits, size_t> pinned;  // the size of each block of the host's memory
  std::map<std::string, long> counts;
  std::map<void*, Graph> captures;  // by stream
  // As on a device, a kernel's fault is reported by the next wait. There it would never clear.
  std::vector<Fault> faults;
};
State& state = *new State;  // never destroyed, since TVM frees memory while the process ends
thread_local int current_device = 0, last_code = 0;
thread_local bool is_capturing = false;
thread_local std::string last_text;

long setting(const char* name, long otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atol(text) : otherwise;
}
int capability() { return setting("STAND_IN_CAPABILITY", 90); }
size_t capacity() { return setting("STAND_IN_MEMORY", 8L << 30); }
size_t most_shared_bytes() {
  int version = capability();
  return (version == 90 ? 227 : version == 80 || version == 87 ? 163 : version > 80 ? 99 : 64) << 10;
}

int attempt(const Work& work) {
  std::lock_guard<std::mutex> held(state.lock);
  try {
    work();
    return 0;
  } catch (const Fault& fault) {
    last_text = fault.what();
    return last_code = fault.code;
  } catch (const std::exception& error) {
    last_text = std::string("the stand-in cannot read this PTX: ") + error.what();
    return last_code = kInvalidPtx;
  }
}

void refuse_in_capture(const char* what) {
  if (is_capturing) fail(kNotInCapture, what, " is not permitted while a graph is captured");
}

// A device gets its context from the first call that needs one.
int open_device() { return state.counts["open devices"] |= 1 << current_device, current_device; }

Streams::Stream& stream_of(void* handle) { return state.streams.find(handle, open_device()); }

void reach(const Point& point) {
  refuse_in_capture("waiting");
  state.counts["waits"]++;
  state.streams.reach(point);
}

void wait(const Point& point) {
  reach(point);
  std::vector<Fault> faults = std::move(state.faults);
  if (!faults.empty()) throw faults.front();
}

Point enqueue(void* handle, const Work& work) {
  state.counts["stream"] = reinterpret_cast<long>(handle);
  if (state.captures.count(handle)) return state.captures[handle].push_back(work), nullptr;
  refuse_in_capture("work on another stream");
  if (stream_of(handle).device != current_device) fail(kInvalidValue, "the stream is another device's");
  return state.streams.add(stream_of(handle), [work] {
    try {
      work();
    } catch (const Fault& fault) {
      state.faults.push_back(fault);
    }
  });
}

bool is_pinned(void* address) {
  auto after = state.pinned.upper_bound(Bits(address));
  return after != state.pinned.begin() && (--after, Bits(address) < after->first + after->second);
}

// Machine code needs the device's major version, and PTX any version up to the device's.
std::string_view ptx_in(const uint8_t* fatbin) {
  struct Header { uint32_t magic; uint16_t version, size; uint64_t contents; };
  struct Entry { uint16_t kind, version; uint32_t size; uint64_t contents; uint32_t compressed, unused[2], architecture; };
  auto header = reinterpret_cast<const Header*>(fatbin);
  if (header->magic != 0xba55ed50) fail(kInvalidPtx, "the stand-in takes only fatbins");
  std::string_view text;
  bool is_usable = false;
  for (const uint8_t *at = fatbin + header->size, *end = at + header->contents; at < end;) {
    auto entry = reinterpret_cast<const Entry*>(at);
    bool is_ptx = entry->kind == 1;
    int version = entry->architecture;
    is_usable |= version <= capability() && (is_ptx || version / 10 == capability() / 10);
    if (is_ptx && !entry->compressed) text = {reinterpret_cast<const char*>(at + entry->size), entry->contents};
    at += entry->size + entry->contents;
  }
  if (!is_usable) fail(kNoBinary, "CUDA_ERROR_NO_BINARY_FOR_GPU");
  if (text.empty()) fail(kInvalidPtx, "the stand-in needs PTX, from nvcc with --compress-mode=none");
  return text;
}

struct Configuration {
  Extent grid, block;
  unsigned dynamic_bytes;
  void* stream;
};

void require_limits(const Configuration& c, const Kernel& kernel) {
  const Extent most_blocks = {2147483647, 65535, 65535}, most_threads = {1024, 1024, 64};
  for (int n = 0; n < 3; n++)
    if (!c.grid[n] || !c.block[n] || c.grid[n] > most_blocks[n] || c.block[n] > most_threads[n])
      fail(kInvalidValue, "the grid or the block is empty or too large");
  if (size_t(c.block[0]) * c.block[1] * c.block[2] > kernel.most_threads) fail(kInvalidValue, "too many threads");
  size_t allowed = kernel.most_dynamic_bytes ? kernel.most_dynamic_bytes : (48 << 10) - kernel.shared_bytes;
  if (c.dynamic_bytes > allowed || kernel.shared_bytes + c.dynamic_bytes > most_shared_bytes())
    fail(kInvalidValue, "too much shared memory");
}

}  // namespace

// For tests: "launches", "graph launches", "waits", "uploads", "downloads", "allocations", "bytes",
// "bank conflicts", the last "stream", or a bit for each of the "open devices".
extern "C" __attribute__((visibility("default"))) long stand_in_count(const char* name) {
  if (name == std::string("bank conflicts")) return bank_conflicts;
  return name == std::string("bytes") ? state.memory.used : state.counts[name];
}

// Errors

#define TEXT extern "C" __attribute__((visibility("default"))) const char*
TEXT cudaGetErrorString(int) { return last_text.c_str(); }
TEXT cudaGetErrorName(int code) { return code == kOutOfMemory ? "cudaErrorMemoryAllocation" : "cudaError"; }
API cuGetErrorName(int, const char** text) { return *text = last_text.c_str(), 0; }
API cuGetErrorString(int, const char** text) { return *text = last_text.c_str(), 0; }
API cudaPeekAtLastError() { return last_code; }
API cudaGetLastError() { int code = last_code; return last_code = 0, code; }

// Devices

API cuDriverGetVersion(int* version) { return *version = setting("STAND_IN_DRIVER", 13000), 0; }
API cudaGetDeviceCount(int* count) {
  *count = setting("STAND_IN_DEVICES", 2);
  return setting("STAND_IN_DRIVER", 13000) < 13000 ? kOldDriver : *count ? 0 : kNoDevice;
}
API cudaGetDevice(int* device) { return *device = current_device, 0; }
API cudaSetDevice(int device) {
  return attempt([&] {
    if (device < 0 || device >= setting("STAND_IN_DEVICES", 2)) fail(kInvalidDevice, "invalid device ordinal");
    current_device = device;
    open_device();
  });
}
API cuDeviceGet(int* device, int number) { return *device = number, 0; }
API cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  return attempt([&] { *flags = 0, *is_active = state.counts["open devices"] >> device & 1; });
}
API cuCtxGetCurrent(Bits* context) { return *context = current_device + 1, 0; }
API cuDeviceGetName(char* name, int size, int) { return std::snprintf(name, size, "CUDA stand-in"), 0; }
API cudaDeviceGetAttribute(int* value, int attribute, int) {
  const std::map<int, int> known = {
      {1, 1024}, {2, 1024}, {3, 1024}, {4, 64}, {8, 48 << 10}, {10, 32}, {12, 65536}, {13, 1000000}, {16, 4},
      {38, 4 << 20}, {75, capability() / 10}, {76, capability() % 10}, {97, int(most_shared_bytes())}};
  return known.count(attribute) ? (*value = known.at(attribute), 0) : kInvalidValue;
}
API cudaGetDeviceProperties(void* properties, int) {
  struct Start { char name[256], uuid[16], luid[8]; unsigned node_mask; size_t memory; };
  return *static_cast<Start*>(properties) = {"CUDA stand-in", {}, {}, 0, capacity()}, 0;
}

// Memory

API cudaMemGetInfo(size_t* free, size_t* total) { return *total = capacity(), *free = *total - std::min(*total, state.memory.used), 0; }
API cudaMalloc(Bits* address, size_t size) {
  return attempt([&] {
    refuse_in_capture("allocating");
    if (state.memory.used + size > capacity()) fail(kOutOfMemory, "out of memory");
    state.counts["allocations"]++;
    *address = size ? state.memory.allocate(size, open_device()) : 0;
  });
}
API cudaFree(Bits address) {
  return attempt([&] {
    refuse_in_capture("freeing");
    if (address) reach(state.streams.all(open_device())), state.memory.release(address);
  });
}
API cudaMallocHost(void** address, size_t size) {
  return attempt([&] { *address = std::aligned_alloc(256, size / 256 * 256 + 256), state.pinned[Bits(*address)] = size; });
}
API cudaFreeHost(void* address) {
  return attempt([&] { reach(state.streams.all(open_device())), state.pinned.erase(Bits(address)), std::free(address); });
}
// Pageable memory is the caller's again when this returns: a source has been staged, and a target written.
API cudaMemcpyAsync(void* to, void* from, size_t size, int kind, void* stream) {
  enum { kToDevice = 1, kToHost = 2 };
  auto place = [=](void* address, bool is_host) { return is_host ? address : state.memory.at(Bits(address), size); };
  return attempt([&] {
    state.counts["uploads"] += kind == kToDevice, state.counts["downloads"] += kind == kToHost;
    if (!size) return;
    place(to, kind == kToHost), place(from, kind == kToDevice);  // a bad address fails the call itself
    bool is_pageable = (kind == kToDevice && !is_pinned(from)) || (kind == kToHost && !is_pinned(to));
    if (is_pageable) refuse_in_capture("copying pageable memory");
    std::shared_ptr<std::string> staged;
    if (is_pageable && kind == kToDevice) staged = std::make_shared<std::string>(static_cast<char*>(from), size);
    Point copied = enqueue(stream, [=] {
      std::memmove(place(to, kind == kToHost), staged ? staged->data() : place(from, kind == kToDevice), size);
    });
    if (is_pageable && kind == kToHost) reach(copied);
  });
}
API cudaMemcpyPeerAsync(void* to, int, void* from, int, size_t size, void* stream) { return cudaMemcpyAsync(to, from, size, 3, stream); }
API cudaMemsetAsync(Bits to, int byte, size_t size, void* stream) {
  return attempt([&] { enqueue(stream, [=] { std::memset(state.memory.at(to, size), byte, size); }); });
}

// Streams and events

API cudaStreamCreateWithFlags(void** stream, unsigned flags) {
  constexpr unsigned kNonBlocking = 1;
  return attempt([&] { *stream = state.streams.create(open_device(), !(flags & kNonBlocking)); });
}
API cudaStreamCreate(void** stream) { return cudaStreamCreateWithFlags(stream, 0); }
API cudaStreamDestroy(void* stream) { return attempt([&] { stream_of(stream).is_destroyed = true; }); }
API cudaStreamSynchronize(void* stream) { return attempt([&] { wait(state.streams.add(stream_of(stream), nullptr)); }); }
API cudaDeviceSynchronize() { return attempt([&] { wait(state.streams.all(open_device())); }); }
API cudaStreamWaitEvent(void* stream, Event* event, unsigned) {
  return attempt([&] { refuse_in_capture("an event"), state.streams.add(stream_of(stream), nullptr, {event->point}); });
}
API cudaEventCreateWithFlags(Event** event, unsigned) { return attempt([&] { *event = new Event{open_device()}; }); }
API cudaEventCreate(Event** event) { return cudaEventCreateWithFlags(event, 0); }
API cudaEventDestroy(Event* event) { return attempt([&] { delete event; }); }
API cudaEventRecord(Event* event, void* stream) {
  return attempt([&] {
    refuse_in_capture("an event");
    if (stream_of(stream).device != event->device) fail(kInvalidValue, "the event is another device's");
    auto time = event->time = std::make_shared<Clock::time_point>();
    event->point = state.streams.add(stream_of(stream), [time] { *time = Clock::now(); });
  });
}
API cuCtxRecordEvent(Bits context, Event* event) {
  return attempt([&] {
    if (int(context) - 1 != event->device) fail(kInvalidValue, "the event is another device's");
    event->point = state.streams.all(event->device), event->time = nullptr;
  });
}
API cudaEventSynchronize(Event* event) { return attempt([&] { wait(event->point); }); }
API cuEventQuery(Event* event) {
  std::lock_guard<std::mutex> held(state.lock);
  return is_reached(event->point) ? 0 : kNotReady;
}
API cudaEventElapsedTime(float* ms, Event* start, Event* end) {
  return attempt([&] {
    if (!start->time || !end->time || !is_reached(start->point) || !is_reached(end->point))
      fail(kNotReady, "an event has not been reached");
    *ms = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  });
}

// Graphs

API cudaStreamBeginCapture(void* stream, int) {
  return attempt([&] {
    if (!stream) fail(kNotInCapture, "the default stream cannot be captured");
    state.captures[stream], is_capturing = true;
  });
}
API cudaStreamEndCapture(void* stream, Graph** graph) {
  return attempt([&] { *graph = new Graph(state.captures.at(stream)), state.captures.erase(stream), is_capturing = false; });
}
API cudaStreamIsCapturing(void* stream, int* status) {
  return attempt([&] { stream_of(stream), *status = state.captures.count(stream); });
}
API cudaGraphGetNodes(Graph* graph, void** nodes, size_t* count) { return *count = graph->size(), nodes ? kInvalidValue : 0; }
API cudaGraphInstantiate(Graph** ready, Graph* graph, unsigned long long) { return *ready = new Graph(*graph), 0; }
API cudaGraphDestroy(Graph* graph) { return delete graph, 0; }
API cudaGraphExecDestroy(Graph* graph) { return delete graph, 0; }
API cudaGraphLaunch(Graph* graph, void* stream) {
  return attempt([&] {
    state.counts["graph launches"]++;
    for (const Work& work : *graph) enqueue(stream, work);
  });
}

// Modules and kernels

API cuModuleLoadData(Module** module, const uint8_t* fatbin) {
  return attempt([&] { *module = new Module(ptx_in(fatbin), state.memory, current_device); });
}
API cuModuleUnload(Module* module) {
  return attempt([&] {
    state.streams.reach(state.streams.all(open_device()));
    for (auto& [name, variable] : module->globals) state.memory.release(variable.address);
    delete module;
  });
}
API cuModuleGetFunction(Kernel** found, Module* module, const char* name) {
  return attempt([&] {
    if (!module->functions.count(name)) fail(kNotFound, "CUDA_ERROR_NOT_FOUND");
    if (!module->kernels.count(name)) {
      auto kernel = std::make_unique<Kernel>();
      kernel->name = name;
      Decoder(*module, *kernel).decode();
      module->kernels[name] = std::move(kernel);
    }
    *found = module->kernels[name].get();
  });
}
API cuFuncSetAttribute(Kernel* kernel, int attribute, int value) {
  constexpr int kMostDynamicBytes = 8;
  if (attribute != kMostDynamicBytes || kernel->shared_bytes + value > most_shared_bytes()) return kInvalidValue;
  return kernel->most_dynamic_bytes = value, 0;
}
API cuLaunchKernelEx(const Configuration* c, Kernel* kernel, void** arguments, void**) {
  return attempt([&] {
    require_limits(*c, *kernel);
    state.counts["launches"]++;
    Launch launch{kernel, c->grid, c->block, c->dynamic_bytes, std::vector<uint8_t>(kernel->parameter_bytes), current_device,
                  size_t(setting("STAND_IN_BLOCKS", -1))};
    for (auto [offset, size] : kernel->parameters) std::memcpy(&launch.parameters[offset], *arguments++, size);
    enqueue(c->stream, [launch] {
      try {
        run(launch, state.memory);
      } catch (const Fault& fault) {
        throw Fault(fault.code, launch.kernel->name + ": " + fault.what());
      }
    });
  });
}
API cuTensorMapEncodeTiled() { return kInvalidValue; }
