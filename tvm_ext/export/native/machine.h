// The processor and the limits of this process, as hardware/host.py finds them for Python.

#pragma once

#include <sched.h>
#include <sys/auxv.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <cmath>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>

#include "tensors.h"

namespace tvmx {

using std::filesystem::path;

// By LLVM's name, whether the processor and the system support an extension.
inline std::map<std::string, bool> Features() {
#if defined(__x86_64__)
  // Older compilers know some of these only as bits of CPUID.
  auto bit = [](unsigned leaf, unsigned subleaf, int word, int position) {
    unsigned words[4] = {};
    __get_cpuid_count(leaf, subleaf, &words[0], &words[1], &words[2], &words[3]);
    return (words[word] >> position & 1) != 0;
  };
#define HAS(name) {name, __builtin_cpu_supports(name) != 0}
  return {HAS("avx"), HAS("avx2"), HAS("fma"), HAS("fma4"), HAS("popcnt"), HAS("sse4.1"),
          HAS("sse4.2"), HAS("ssse3"), HAS("avx512f"), HAS("avx512bw"), HAS("avx512cd"),
          HAS("avx512dq"), HAS("avx512vl"), HAS("avx512ifma"), HAS("avx512vbmi"),
          HAS("avx512vbmi2"), HAS("avx512vnni"), HAS("avx512bitalg"), HAS("avx512vpopcntdq"),
          {"f16c", bit(1, 0, 2, 29)}, {"avxvnni", bit(7, 1, 0, 4)},
          {"avx512fp16", bit(7, 0, 3, 23)}, HAS("bmi"), HAS("bmi2"), {"movbe", bit(1, 0, 2, 22)},
          {"lzcnt", bit(0x80000001, 0, 2, 5)}};
#undef HAS
#elif defined(__aarch64__)
  unsigned long has = getauxval(AT_HWCAP);
  return {{"dotprod", has & HWCAP_ASIMDDP}, {"fullfp16", has & HWCAP_ASIMDHP},
          {"sve", has & HWCAP_SVE}};
#else
  return {};
#endif
}

// The number at that position among a file's words, or infinity if there is no positive one.
inline double NumberIn(const path& file, int position = 0) {
  std::ifstream words(file);
  double number = 0;
  for (int n = 0; n <= position; ++n) words >> number;
  return words && number > 0 ? number : INFINITY;
}

// The process's control group and each one above it, where systems usually mount them.
inline std::vector<path> Groups(const std::string& controller) {
  std::vector<path> found;
  std::ifstream lines("/proc/self/cgroup");
  for (std::string id, names, group;
       getline(lines, id, ':') && getline(lines, names, ':') && getline(lines, group);) {
    if (!names.empty() && ("," + names + ",").find("," + controller + ",") == names.npos) continue;
    found.push_back(path("/sys/fs/cgroup") / names);
    for (const path& part : path(group).relative_path()) found.push_back(found.back() / part);
  }
  return found;
}

inline int DefaultThreads() {
  const char* setting = std::getenv("TVM_NUM_THREADS");
  if (setting && std::atoi(setting) > 0) return std::atoi(setting);
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return sysconf(_SC_NPROCESSORS_ONLN);
  std::set<std::string> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    std::string siblings = std::to_string(cpu);
    std::ifstream("/sys/devices/system/cpu/cpu" + siblings + "/topology/thread_siblings_list") >>
        siblings;
    cores.insert(siblings);
  }
  double threads = cores.size();
  for (const path& group : Groups("cpu")) {
    // Without a quota, each ratio is infinite or NaN, which fmin passes over.
    threads = std::fmin(threads, NumberIn(group / "cpu.max") / NumberIn(group / "cpu.max", 1));
    threads = std::fmin(threads, NumberIn(group / "cpu.cfs_quota_us") /
                                     NumberIn(group / "cpu.cfs_period_us"));
  }
  return std::max<int>(1, std::ceil(threads));
}

inline int64_t DefaultMemoryLimit() {
  const char* setting = std::getenv("TVM_EXT_MEMORY_LIMIT");
  if (setting && std::atoll(setting) > 0) return std::atoll(setting);
  double bytes = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGE_SIZE);
  for (const path& group : Groups("memory")) {
    bytes = std::min({bytes, NumberIn(group / "memory.max"),
                      NumberIn(group / "memory.limit_in_bytes")});
  }
  return bytes;
}

}  // namespace tvmx
