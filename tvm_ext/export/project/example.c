/* Lists a model's inputs, runs it on ones, and lists its outputs: example MODEL_FOLDER */

#include <stdio.h>
#include <stdlib.h>

#include "tvmx.h"

static void require(tvmx_status status) {
  if (status == TVMX_OK) return;
  fprintf(stderr, "error %d: %s\n", (int)status, tvmx_last_error());
  exit(1);
}

static void print(const char* role, const tvmx_tensor* tensor) {
  printf("%s %s: %s[", role, tensor->name, tvmx_type_name(tensor->type));
  for (int axis = 0; axis < tensor->rank; ++axis) {
    printf("%s%lld", axis ? ", " : "", (long long)tensor->shape[axis]);
  }
  printf("]\n");
}

/* Where the model leaves a size open, the batch is 1 and any other size is 32. */
static tvmx_tensor ones_for(const tvmx_tensor* port) {
  tvmx_tensor tensor = *port;
  int64_t* shape = calloc((size_t)port->rank + 1, sizeof *shape);
  tensor.bytes = tvmx_type_size(port->type);
  for (int axis = 0; axis < port->rank; ++axis) {
    shape[axis] = port->shape[axis] >= 0 ? port->shape[axis] : axis ? 32 : 1;
    tensor.bytes *= (size_t)shape[axis];
  }
  tensor.shape = shape;
  void* data = calloc(tensor.bytes + 1, 1); /* the rarer types stay zero */
  for (size_t n = 0; n < tensor.bytes / tvmx_type_size(port->type); ++n) {
    if (port->type == TVMX_FLOAT32) ((float*)data)[n] = 1;
    if (port->type == TVMX_INT32) ((int32_t*)data)[n] = 1;
    if (port->type == TVMX_INT64) ((int64_t*)data)[n] = 1;
  }
  tensor.data = data;
  return tensor;
}

int main(int argc, char** argv) {
  tvmx_model* model;
  require(tvmx_open(argc > 1 ? argv[1] : "model", &model));

  const tvmx_list* ports = tvmx_inputs(model);
  tvmx_tensor* inputs = calloc(ports->count + 1, sizeof *inputs);
  for (size_t n = 0; n < ports->count; ++n) {
    print("input", &ports->tensors[n]);
    inputs[n] = ones_for(&ports->tensors[n]);
  }

  tvmx_list* outputs;
  require(tvmx_run(model, inputs, ports->count, &outputs));
  for (size_t n = 0; n < outputs->count; ++n) print("output", &outputs->tensors[n]);

  tvmx_free(outputs);
  for (size_t n = 0; n < ports->count; ++n) {
    free((void*)inputs[n].shape);
    free((void*)inputs[n].data);
  }
  free(inputs);
  tvmx_close(model);
  return 0;
}
