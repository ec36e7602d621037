// Outputs that become the next run's inputs. runtime/state.py makes the links, and has the terms.

#pragma once

#include "program.h"

namespace tvmx {

constexpr int64_t kDefaultLength = TVMX_DEFAULT_LENGTH;

struct Link {
  size_t output, input;
  Declared port;
  Sizes growing;
  int64_t token;  // an input's position, or -1
};

// How a state steps. Without a `program` of its own it runs the model's.
struct Stepping {
  std::optional<Program> program;
  List<Declared> given;  // the inputs that are not tied
  Sizes positions;  // theirs among the step's
  std::vector<Link> links;
  size_t count;  // of the step's inputs

  Stepping(const path& folder, const Json& entry)
      : given(entry["inputs"].Ports()),
        positions(entry["positions"].Numbers()),
        count(entry["count"].Number()) {
    if (entry.Has("step")) program.emplace(folder, entry["step"]);
    for (const Json& link : entry["links"].Items()) {
      links.push_back({size_t(link["output"].Number()), size_t(link["input"].Number()),
                       link["port"].Port(), link["growing"].Numbers(), link["token"].Number()});
    }
  }
};

class State {
 public:
  State(Stepping& parts, int64_t limit) : parts_(parts), limit_(limit) {}

  void Reset() { values_.clear(); }

  int64_t Length() const {
    for (const Link& link : parts_.links) {
      if (values_.empty() || link.growing.empty()) continue;
      if (link.token >= 0) return values_.at(link.token).shape()[0];
      return shape_of(values_.at(link.input)).at(link.growing[0]);
    }
    return 0;
  }

  // The model's outputs, of which the tied ones are undefined.
  template <typename Step>
  Tensors Run(const tvmx_tensor* inputs, size_t count, Step step) {
    Tensors given = Accepted(inputs, count, parts_.given);
    Tensors later = values_.empty() ? FirstValues(given) : values_, arguments = later;
    for (size_t n = 0; n < given.size(); ++n) arguments.at(parts_.positions.at(n)) = given[n];
    Tensors outputs = step(arguments);
    for (const Link& link : parts_.links) {
      Tensor result = std::exchange(outputs.at(link.output), Tensor());
      if (link.token >= 0) {
        later.at(link.token) = result;
      } else if (IsTaken(link, shape_of(result))) {
        later.at(link.input) = result;
      }
    }
    values_ = std::move(later);
    return outputs;
  }

 private:
  // Not a placeholder. One that is too long is refused.
  bool IsTaken(const Link& link, const Sizes& shape) const {
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      bool grows = std::count(link.growing.begin(), link.growing.end(), axis);
      if (!grows && !shape[axis]) return false;
      if (!grows || shape[axis] <= limit_) continue;
      Fail(TVMX_BAD_INPUT, "the state would have a length of ", shape[axis], ", and was made for ",
           limit_);
    }
    return true;
  }

  Tensors FirstValues(const Tensors& given) const {
    Bound bound = bind_sizes(parts_.given, shapes_of(given));
    Tensors values(parts_.count);
    for (const Link& link : parts_.links) {
      Sizes shape = bound.shape(link.port);
      if (link.token >= 0) {
        shape.at(link.growing.at(0)) = limit_;
        values.at(link.token) = zeros({0}, "uint8");
      }
      values.at(link.input) = UntouchedZeros(shape, TypeCalled(link.port.dtype));
    }
    return values;
  }

  Stepping& parts_;
  int64_t limit_;
  Tensors values_;  // by the step's inputs
};

}  // namespace tvmx
