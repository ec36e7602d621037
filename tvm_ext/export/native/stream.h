// Runs a model's step again and again, as runtime/stream.py does. ir/streams.py has the terms.

#pragma once

#include "program.h"

namespace tvmx {

constexpr int64_t kEndless = TVMX_ENDLESS;
constexpr int64_t kShortestPiece = TVMX_SHORTEST_PIECE, kLongestPiece = TVMX_LONGEST_PIECE;

struct Timing {
  int64_t axis, rate, extra, delay;

  // The positions that exist, among those of a step of `count` frames.
  Tensor RealPart(const Tensor& tensor, int64_t before, int64_t count, int64_t total) const {
    int64_t first = rate * before - delay, start = std::max<int64_t>(0, -first);
    int64_t stop = std::min(rate * count, rate * total + extra - first);
    return Cut(tensor, axis, start, std::max<int64_t>(0, stop - start));
  }
};

// A model's parts for streaming. The outputs of `front` are the first inputs of `step`.
struct Streaming {
  std::optional<Program> front;
  Program step;
  List<Declared> pushed;  // the step's inputs before its clock and its states
  Sizes axes;        // -1 for an input without an axis of time
  std::vector<Timing> outputs;
  int64_t least, flush;

  Streaming(const path& folder, const Json& entry)
      : step(folder, entry["step"]),
        axes(entry["axes"].Numbers()),
        least(entry["least"].Number()),
        flush(entry["flush"].Number()) {
    if (entry.Has("front")) front.emplace(folder, entry["front"]);
    for (size_t n = 0; n < axes.size(); ++n) pushed.push_back(step.ports.at(n));
    for (const Json& output : entry["outputs"].Items()) {
      outputs.push_back({output["axis"].Number(), output["rate"].Number(), output["extra"].Number(),
                         output["delay"].Number()});
    }
  }
};

class Stream {
 public:
  // For frames that are pushed.
  explicit Stream(Streaming& parts) : parts_(parts) {}

  // For whole inputs, which it owns from here on. With a `piece` of 0 the pieces grow.
  Stream(Streaming& parts, Tensors whole, int64_t piece)
      : parts_(parts), whole_(std::move(whole)), piece_(piece) {
    bind_sizes(parts_.pushed, shapes_of(whole_));
    RequireLength(Count(whole_));
  }

  Tensors Push(const tvmx_tensor* given, size_t count, const Settings& settings) {
    RequirePushable();
    Tensors inputs = Accepted(given, count, parts_.pushed);
    bind_sizes(parts_.pushed, shapes_of(inputs));
    if (!Count(inputs)) Fail(TVMX_BAD_INPUT, "a push needs at least one frame");
    Tensors last = Frames(inputs, Count(inputs) - 1, 1);
    for (size_t n = 0; n < last_.size(); ++n) {
      if (shape_of(last[n]) == shape_of(last_[n])) continue;
      Fail(TVMX_BAD_INPUT, "input '", parts_.pushed[n].name, "' has shape ",
           listed(shape_of(inputs[n])), ", but only its number of frames may change within a stream");
    }
    Tensors pieces = Step(inputs, kEndless, settings);
    last_ = last;
    return pieces;
  }

  Tensors Finish(const Settings& settings) {
    RequirePushable();
    RequireLength(frames_);
    Tensors pieces = Step(Frames(last_, 0, std::max<int64_t>(1, parts_.flush)), frames_, settings);
    has_ended_ = true;
    return pieces;
  }

  // The next piece that is not empty, or none after the last.
  std::optional<Tensors> Next(const Settings& settings) {
    if (whole_.empty()) Fail(TVMX_BAD_ARGUMENT, "only a stream of tvmx_stream_start has a next");
    int64_t total = Count(whole_), end = total + parts_.flush;
    while (frames_ < end) {
      int64_t count = piece_ ? piece_ : std::clamp(frames_, kShortestPiece, kLongestPiece);
      Tensors inputs = Frames(whole_, frames_, std::min(count, end - frames_));
      Tensors pieces = Step(inputs, total, settings);
      for (const Tensor& piece : pieces) {
        if (BytesOf(piece)) return pieces;
      }
    }
    return std::nullopt;
  }

 private:
  void RequirePushable() const {
    if (whole_.size()) Fail(TVMX_BAD_ARGUMENT, "the stream has its inputs: use tvmx_stream_next");
    if (has_ended_) Fail(TVMX_BAD_ARGUMENT, "the stream is finished: open another");
  }

  void RequireLength(int64_t frames) const {
    if (frames >= parts_.least) return;
    Fail(TVMX_BAD_INPUT, "the stream has ", frames, " frames, and the model needs ", parts_.least);
  }

  int64_t Count(const Tensors& inputs) const {
    size_t n = 0;
    while (parts_.axes.at(n) < 0) ++n;
    return inputs.at(n).shape()[parts_.axes[n]];
  }

  Tensors Frames(const Tensors& inputs, int64_t first, int64_t count) const {
    Tensors frames;
    for (size_t n = 0; n < inputs.size(); ++n) {
      int64_t axis = parts_.axes[n];
      frames.push_back(axis < 0 ? Copy(inputs[n]) : Cut(inputs[n], axis, first, count));
    }
    return frames;
  }

  Tensors Step(const Tensors& inputs, int64_t total, const Settings& settings) {
    Tensors arguments = inputs, states = frames_ ? states_ : FirstStates(inputs), pieces;
    arguments.push_back(Vector({frames_, total}));
    arguments.insert(arguments.end(), states.begin(), states.end());
    Tensors results = parts_.step.Run(arguments, settings);
    for (const Timing& timing : parts_.outputs) {
      pieces.push_back(timing.RealPart(results.at(pieces.size()), frames_, Count(inputs), total));
    }
    states_.assign(results.begin() + pieces.size(), results.end());
    frames_ += Count(inputs);
    return pieces;
  }

  Tensors FirstStates(const Tensors& inputs) const {
    Bound bound = bind_sizes(parts_.pushed, shapes_of(inputs));
    const List<Declared>& ports = parts_.step.ports;
    Tensors states;
    for (size_t n = inputs.size() + 1; n < ports.size(); ++n) {
      states.push_back(Zeros(bound.shape(ports[n]), TypeCalled(ports[n].dtype)));
    }
    return states;
  }

  Streaming& parts_;
  Tensors whole_, states_, last_;  // `last_` is the inputs' last frame
  int64_t piece_ = 0, frames_ = 0;
  bool has_ended_ = false;
};

}  // namespace tvmx
