/* drive MODEL MODE [NAME TYPE RANK SIZE... FILE]...
 * Appends a line for each output to standard output, and its bytes to the file "outputs". */

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tvmx.h"

static tvmx_tensor inputs[8];
static int64_t shapes[8][8];
static size_t count;
static tvmx_model* model;
static FILE* sink;

static int failed(tvmx_status status) {
  if (status) printf("error %d %s\n", status, tvmx_last_error());
  return status;
}

static void write_and_free(tvmx_list* list) {
  for (size_t n = 0; n < list->count; ++n) {
    const tvmx_tensor* tensor = &list->tensors[n];
    printf("%s %s", tensor->name, tvmx_type_name(tensor->type));
    for (int axis = 0; axis < tensor->rank; ++axis) printf(" %lld", (long long)tensor->shape[axis]);
    printf("\n");
    if (tensor->bytes) fwrite(tensor->data, 1, tensor->bytes, sink);
  }
  tvmx_free(list);
}

static void* run(void* unused) {
  tvmx_list* outputs;
  (void)unused;
  failed(tvmx_run(model, inputs, count, &outputs));
  return outputs;
}

/* The outputs outlive the model, and a second handle on the same folder comes and goes. */
static void run_in_threads(const char* folder) {
  tvmx_model* other;
  pthread_t threads[3];
  void* outputs[3];
  failed(tvmx_open(folder, &other));
  tvmx_close(other);
  for (int n = 0; n < 3; ++n) pthread_create(&threads[n], NULL, run, NULL);
  for (int n = 0; n < 3; ++n) pthread_join(threads[n], &outputs[n]);
  tvmx_close(model);
  model = NULL;
  for (int n = 0; n < 3; ++n) write_and_free(outputs[n]);
}

static void pull(void) {
  tvmx_stream* stream;
  tvmx_list* piece;
  if (failed(tvmx_stream_start(model, inputs, count, 5, &stream))) return;
  tvmx_close(model);
  model = NULL;
  while (!failed(tvmx_stream_next(stream, &piece)) && piece) write_and_free(piece);
  tvmx_stream_close(stream);
}

/* Each "input" is one push. */
static void push(void) {
  tvmx_stream* stream;
  tvmx_list* piece;
  if (failed(tvmx_stream_open(model, &stream))) return;
  for (size_t n = 0; n < count; ++n) {
    if (!failed(tvmx_stream_push(stream, &inputs[n], 1, &piece))) write_and_free(piece);
  }
  for (int n = 0; n < 2; ++n) {
    if (!failed(tvmx_stream_finish(stream, &piece))) write_and_free(piece);
  }
  tvmx_stream_close(stream);
}

/* Each "input" is one step. Another state runs beside it, and after a reset it all happens again. */
static void step(void) {
  tvmx_state *state, *other;
  tvmx_list* outputs;
  if (failed(tvmx_state_open(model, 6, &state)) || failed(tvmx_state_open(model, 0, &other))) return;
  tvmx_close(model);
  model = NULL;
  for (size_t n = 0; n < 2 * count; ++n) {
    if (n == count) tvmx_state_reset(state);
    if (!tvmx_state_run(other, &inputs[0], 1, &outputs)) tvmx_free(outputs);
    if (!failed(tvmx_state_run(state, &inputs[n % count], 1, &outputs))) write_and_free(outputs);
  }
  printf("error 0 length %d\n", (int)tvmx_state_length(state));
  failed(tvmx_state_truncate(state, 7));
  if (!failed(tvmx_state_truncate(state, 4)) &&
      !failed(tvmx_state_run(state, &inputs[count - 1], 1, &outputs))) {
    write_and_free(outputs);
  }
  tvmx_state_close(state);
  tvmx_state_close(other);
}

/* Spoils the last input in each way, and then runs as it should. */
static void misuse(void) {
  tvmx_tensor *last = &inputs[count - 1], good = *last;
  int64_t other[8] = {0};
  tvmx_list* outputs;
  last->name = "typo", run(NULL), *last = good;
  last->name = inputs[0].name, last->type = inputs[0].type, run(NULL), *last = good;
  last->name = NULL, run(NULL), *last = good;
  last->type = TVMX_FLOAT64, run(NULL), *last = good;
  last->bytes -= 1, run(NULL), *last = good;
  last->data = NULL, run(NULL), *last = good;
  last->rank = 3, last->shape = other, last->bytes = 0, run(NULL), *last = good;
  other[0] = -1, last->shape = other, run(NULL), *last = good;
  failed(tvmx_run(model, inputs, count - 1, &outputs));
  failed(tvmx_run(NULL, inputs, count, &outputs));
  failed(tvmx_set_threads(model, -1));
  tvmx_set_memory_limit(model, 8), run(NULL), tvmx_set_memory_limit(model, 0);
  write_and_free(run(NULL));
}

/* At an odd address, which the library has to notice. */
static void read_data(tvmx_tensor* input, const char* path) {
  char* memory = malloc(input->bytes + 1);
  FILE* file = fopen(path, "rb");
  if (fread(memory + 1, 1, input->bytes, file) != input->bytes) abort();
  fclose(file);
  input->data = memory + 1;
}

int main(int argc, char** argv) {
  const char* mode = argv[2];
  for (char** word = argv + 3; word < argv + argc; ++count) {
    tvmx_tensor* input = &inputs[count];
    input->name = *word++;
    input->type = atoi(*word++);
    input->rank = atoi(*word++);
    input->shape = shapes[count];
    input->bytes = tvmx_type_size(input->type);
    for (int axis = 0; axis < input->rank; ++axis) input->bytes *= shapes[count][axis] = atoi(*word++);
    read_data(input, *word++);
  }
  sink = fopen("outputs", "wb");
  if (!failed(tvmx_open(argv[1], &model))) {
    tvmx_set_seed(model, 5);
    if (!strcmp(mode, "unseeded")) tvmx_clear_seed(model);
    if (!strcmp(mode, "run") || !strcmp(mode, "unseeded")) {
      tvmx_list* outputs = run(NULL);
      if (outputs) write_and_free(outputs);
    }
    if (!strcmp(mode, "threads")) run_in_threads(argv[1]);
    if (!strcmp(mode, "pull")) pull();
    if (!strcmp(mode, "push")) push();
    if (!strcmp(mode, "step")) step();
    if (!strcmp(mode, "misuse")) misuse();
  }
  tvmx_close(model);
  fclose(sink);
  for (size_t n = 0; n < count; ++n) free((char*)inputs[n].data - 1);
  return 0;
}
