// The functions of tvmx.h. No exception leaves them.

#include "model.h"

using namespace tvmx;

struct tvmx_model {
  std::shared_ptr<Model> shared;
};

// It keeps its model, which may be closed first.
struct tvmx_stream {
  std::shared_ptr<Model> model;
  Stepper stepper;

  tvmx_stream(std::shared_ptr<Model> kept, Streaming& parts)
      : model(kept), stepper{parts.plan, parts.step.ports, [kept, &parts](const Tensors& inputs) {
                               return parts.step.Run(inputs, kept->settings());
                             }} {}
};

struct tvmx_state {
  std::shared_ptr<Model> model;
  State state;
};

namespace {

thread_local std::string last_error;

// It holds all that it points to, so it may outlive its model.
struct Outputs : tvmx_list {
  std::shared_ptr<Lease> lease;
  std::deque<std::string> names;
  Tensors values;
  std::vector<tvmx_tensor> entries;

  Outputs(const Model& model, Tensors results) : lease(model.lease), values(std::move(results)) {
    for (size_t n = 0; n < values.size(); ++n) {
      const Tensor& value = values[n];
      if (!value.defined()) continue;  // it stays in a state
      const std::string& name = names.emplace_back(model.outputs.at(n).name);
      entries.push_back({name.c_str(), TypeOf(value).code, value.ndim(), value.shape().data(),
                         DataOf(value), BytesOf(value)});
    }
    count = entries.size();
    tensors = entries.data();
  }
};

template <typename Action>
tvmx_status Guarded(Action action) {
  try {
    action();
    return TVMX_OK;
  } catch (const Failure& failure) {
    last_error = failure.message;
    return failure.status;
  } catch (const std::bad_alloc&) {
    last_error = "out of memory";
    return TVMX_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    last_error = error.what();
    return TVMX_INTERNAL;
  }
}

template <typename Object>
Object& Given(Object* pointer, const char* name) {
  if (!pointer) Fail(TVMX_BAD_ARGUMENT, name, " is null");
  return *pointer;
}

Model& ModelOf(tvmx_model* model) { return *Given(model, "model").shared; }

// Stores what `make` returns, or null if that fails.
template <typename Object, typename Make>
tvmx_status Giving(Object** result, Make make) {
  return Guarded([&] {
    Given(result, "the pointer for the result") = nullptr;
    *result = make();
  });
}

}  // namespace

const char* tvmx_last_error() { return last_error.c_str(); }
const char* tvmx_type_name(tvmx_type type) { return TypeOf(type).name; }
size_t tvmx_type_size(tvmx_type type) { return TypeOf(type).size; }

tvmx_status tvmx_open(const char* folder, tvmx_model** model) {
  return Giving(model, [&] {
    path place = &Given(folder, "folder");
    return Loading(place, [&] { return new tvmx_model{std::make_shared<Model>(place / "")}; });
  });
}

void tvmx_close(tvmx_model* model) { delete model; }

const tvmx_list* tvmx_inputs(const tvmx_model* model) {
  return model ? &model->shared->described_inputs : nullptr;
}

const tvmx_list* tvmx_outputs(const tvmx_model* model) {
  return model ? &model->shared->described_outputs : nullptr;
}

tvmx_status tvmx_set_threads(tvmx_model* model, int threads) {
  return Guarded([&] {
    if (threads < 0) Fail(TVMX_BAD_ARGUMENT, "threads must be 0 or more, not ", threads);
    ModelOf(model).Set(&Settings::threads, threads ? threads : DefaultThreads());
  });
}

tvmx_status tvmx_set_memory_limit(tvmx_model* model, uint64_t bytes) {
  return Guarded([&] {
    int64_t limit = bytes ? std::min<uint64_t>(bytes, INT64_MAX) : DefaultMemoryLimit();
    ModelOf(model).Set(&Settings::memory_limit, limit);
  });
}

tvmx_status tvmx_set_seed(tvmx_model* model, uint64_t seed) {
  return Guarded([&] { ModelOf(model).Set(&Settings::seed, std::optional(seed)); });
}

tvmx_status tvmx_clear_seed(tvmx_model* model) {
  return Guarded([&] { ModelOf(model).Set(&Settings::seed, std::optional<uint64_t>()); });
}

tvmx_status tvmx_run(tvmx_model* model, const tvmx_tensor* inputs, size_t count,
                     tvmx_list** outputs) {
  return Giving(outputs, [&] {
    Model& opened = ModelOf(model);
    return new Outputs(opened, opened.Run(Accepted(inputs, count, opened.inputs)));
  });
}

void tvmx_free(tvmx_list* outputs) { delete static_cast<Outputs*>(outputs); }

tvmx_status tvmx_state_open(tvmx_model* model, int64_t length, tvmx_state** state) {
  return Giving(state, [&] {
    if (length < 0) Fail(TVMX_BAD_ARGUMENT, "length must be 0 or more, not ", length);
    Stepping& parts = ModelOf(model).stepping();
    return new tvmx_state{model->shared, State(parts, length ? length : DEFAULT_LENGTH)};
  });
}

tvmx_status tvmx_state_run(tvmx_state* state, const tvmx_tensor* inputs, size_t count,
                           tvmx_list** outputs) {
  return Giving(outputs, [&] {
    Model& model = *Given(state, "state").model;
    std::optional<Program>& own = model.stepping().program;
    auto step = [&](const Tensors& tensors) {
      return own ? own->Run(tensors, model.settings()) : model.Run(tensors);
    };
    Tensors given = Accepted(inputs, count, model.stepping().given);
    return new Outputs(model, state->state.Run(given, step));
  });
}

int64_t tvmx_state_length(const tvmx_state* state) { return state ? state->state.Length() : 0; }

void tvmx_state_reset(tvmx_state* state) {
  if (state) state->state.Truncate(0);
}

tvmx_status tvmx_state_truncate(tvmx_state* state, int64_t length) {
  return Guarded([&] { Given(state, "state").state.Truncate(length); });
}

void tvmx_state_close(tvmx_state* state) { delete state; }

tvmx_status tvmx_stream_start(tvmx_model* model, const tvmx_tensor* inputs, size_t count,
                              int64_t frames, tvmx_stream** stream) {
  return Giving(stream, [&] {
    if (frames < 0) Fail(TVMX_BAD_ARGUMENT, "frames must be 0 or more, not ", frames);
    Streaming& parts = ModelOf(model).streaming();
    Tensors whole;
    if (parts.front) {
      Tensors given = Accepted(inputs, count, parts.front->ports);
      whole = parts.front->Run(given, model->shared->settings());
    } else {
      for (const Tensor& given : Accepted(inputs, count, parts.pushed)) whole.push_back(copy_of(given));
    }
    auto started = std::make_unique<tvmx_stream>(model->shared, parts);
    started->stepper.start(whole, frames);
    return started.release();
  });
}

tvmx_status tvmx_stream_next(tvmx_stream* stream, tvmx_list** piece) {
  return Giving(piece, [&] {
    Model& model = *Given(stream, "stream").model;
    Tensors next = stream->stepper.next_piece();
    return next.empty() ? nullptr : new Outputs(model, next);
  });
}

tvmx_status tvmx_stream_open(tvmx_model* model, tvmx_stream** stream) {
  return Giving(stream, [&] {
    Streaming& parts = ModelOf(model).streaming();
    if (parts.front) {
      Fail(TVMX_BAD_ARGUMENT, "the model's front needs its whole inputs: use tvmx_stream_start");
    }
    return new tvmx_stream(model->shared, parts);
  });
}

tvmx_status tvmx_stream_push(tvmx_stream* stream, const tvmx_tensor* inputs, size_t count,
                             tvmx_list** piece) {
  return Giving(piece, [&] {
    Model& model = *Given(stream, "stream").model;
    Tensors given = Accepted(inputs, count, model.streaming().pushed);
    return new Outputs(model, stream->stepper.push(given));
  });
}

tvmx_status tvmx_stream_finish(tvmx_stream* stream, tvmx_list** piece) {
  return Giving(piece, [&] {
    Model& model = *Given(stream, "stream").model;
    return new Outputs(model, stream->stepper.finish());
  });
}

void tvmx_stream_close(tvmx_stream* stream) { delete stream; }
