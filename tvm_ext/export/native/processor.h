// Which of the features in runtime_rules/processors.py this processor has.

#pragma once

#include <sys/auxv.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "manifest.h"

namespace tvmx {

inline bool IsUsable(const Feature& feature) {
  const Word& word = feature.word;
#ifdef __x86_64__
  unsigned words[4] = {};
  if (word.leaf < 0) return false;
  __get_cpuid_count(word.leaf, word.subleaf, &words[0], &words[1], &words[2], &words[3]);
  // The system must also keep the wider registers when it switches threads.
  auto is = [&](const char* prefix) { return feature.name.rfind(prefix, 0) == 0; };
  if ((is("avx") || is("fma") || is("f16c")) && !__builtin_cpu_supports("avx")) return false;
  if (is("avx512") && !__builtin_cpu_supports("avx512f")) return false;
  return words[word.position] >> feature.bit & 1;
#else
  return word.leaf < 0 && getauxval(AT_HWCAP) >> feature.bit & 1;
#endif
}

inline Processor ThisProcessor() {
  Processor found{TVMX_ARCHITECTURE};
  for (const Feature& feature : FEATURES) {
    if (IsUsable(feature)) found.features.push_back(feature.name);
  }
  return found;
}

}  // namespace tvmx
