// What the rules ask of the system, as runtime_rules/basic_system.py gives it to Python.

#pragma once

#include <sched.h>
#include <unistd.h>

#include <fstream>

#include "python.h"

namespace tvmx {

inline Str file_text(const Str& path) {
  std::ostringstream content;
  content << std::ifstream(path).rdbuf();
  Str text = content.str();
  return text.erase(text.find_last_not_of(" \n") + 1);
}

inline Str setting(const Str& name) {
  const char* value = std::getenv(name.c_str());
  return value ? value : "";
}

inline List<Int> allowed_cpus() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return py::range_(sysconf(_SC_NPROCESSORS_ONLN));
  List<Int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
  }
  return cpus;
}

inline Int physical_bytes() { return Int{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGE_SIZE); }

}  // namespace tvmx
