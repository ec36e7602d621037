// Outputs that become the next run's inputs, by runtime_rules/states.py.

#pragma once

#include "program.h"

namespace tvmx {

// How a state steps. Without a `program` of its own it runs the model's.
struct Stepping {
  std::optional<Program> program;
  List<Declared> given;  // the inputs that are not tied
  Sizes positions;  // theirs among the step's
  List<Link> links;
  Int count;  // of the step's inputs

  Stepping(const path& folder, const Json& entry)
      : given(entry["inputs"].Ports()),
        positions(entry["positions"].Numbers()),
        links(entry["links"].Each(LinkOf)),
        count(entry["count"].Number()) {
    if (entry.Has("step")) program.emplace(folder, entry["step"]);
  }

  static Link LinkOf(const Json& entry) {
    return {entry["output"].Number(), entry["input"].Number(), entry["port"].Port(),
            entry["growing"].Numbers(), entry["token"].Number()};
  }
};

class State {
 public:
  State(const Stepping& parts, Int limit) : parts_(parts), limit_(limit) {}

  Int Length() const { return held_length(parts_.links, values_); }
  void Truncate(Int length) { values_ = truncated(parts_.links, values_, length); }

  // The model's outputs, of which the tied ones are undefined.
  template <typename Step>
  Tensors Run(const Tensors& given, Step step) {
    Tensors values = values_.empty() ? FirstValues(given) : values_, arguments = values;
    for (size_t n = 0; n < given.size(); ++n) arguments.at(parts_.positions.at(n)) = given[n];
    Tensors outputs;
    try {
      outputs = step(arguments);
    } catch (const Error&) {
      RequireMatch(given, values);
      throw;
    }
    values_ = advanced(parts_.links, values, outputs, limit_);
    for (const Link& link : parts_.links) outputs.at(link.output) = Tensor();
    return outputs;
  }

 private:
  // In the terms of the model's own inputs, which are not those of a step.
  void RequireMatch(const Tensors& given, const Tensors& values) const {
    List<Declared> ports = parts_.given;
    List<Sizes> shapes = shapes_of(given);
    bind_sizes(ports, shapes);
    for (const Link& link : parts_.links) {
      ports.push_back(link.port);
      shapes.push_back(link.held_shape(values));
    }
    try {
      bind_sizes(ports, shapes);
    } catch (const Error& misfit) {
      throw Error(misfit.message + misfit_advice(parts_.links, values, true));
    }
  }

  Tensors FirstValues(const Tensors& given) const {
    Bound bound = bind_sizes(parts_.given, shapes_of(given));
    Tensors firsts;
    for (const Link& link : parts_.links) firsts.push_back(link.first_value(bound));
    return holding(parts_.links, firsts, parts_.count, limit_);
  }

  const Stepping& parts_;
  Int limit_;
  Tensors values_;
};

}  // namespace tvmx
