// A model's parts for streaming. runtime_rules/streams.py runs them.

#pragma once

#include "program.h"

namespace tvmx {

// The outputs of `front` are the first inputs of `step`.
struct Streaming {
  std::optional<Program> front;
  Program step;
  Plan plan;
  List<Declared> pushed;  // the step's inputs before its clock and its states

  Streaming(const path& folder, const Json& entry)
      : step(folder, entry["step"]),
        plan{entry["axes"].Numbers(), entry["outputs"].Each(TimingOf), entry["least"].Number()},
        pushed(py::slice(step.ports, 0, plan.axes.size())) {
    if (entry.Has("front")) front.emplace(folder, entry["front"]);
  }

  static Timing TimingOf(const Json& entry) {
    return {entry["axis"].Number(), entry["rate"].Number(), entry["extra"].Number(),
            entry["delay"].Number()};
  }
};

}  // namespace tvmx
