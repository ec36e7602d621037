/* Runs a model that `tvm-ext export` wrote. It needs C99 or C++, and no Python. */

#ifndef TVMX_H_
#define TVMX_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* A call that fails changes nothing, and sets the pointer that it would have given to NULL. */
typedef enum {
  TVMX_OK = 0,
  TVMX_BAD_ARGUMENT = 1,  /* a null pointer, a count out of range, or a call out of order */
  TVMX_BAD_INPUT = 2,     /* an input's name, type or shape, or an index in it */
  TVMX_BAD_MODEL = 3,     /* missing, damaged, or built for another processor */
  TVMX_OUT_OF_MEMORY = 4, /* also a run that would exceed the memory limit */
  TVMX_INTERNAL = 5
} tvmx_status;

/* The numbers are ONNX's. A bool takes one byte. */
typedef enum {
  TVMX_UNKNOWN = 0,
  TVMX_FLOAT32 = 1,
  TVMX_UINT8 = 2,
  TVMX_INT8 = 3,
  TVMX_UINT16 = 4,
  TVMX_INT16 = 5,
  TVMX_INT32 = 6,
  TVMX_INT64 = 7,
  TVMX_BOOL = 9,
  TVMX_FLOAT16 = 10,
  TVMX_FLOAT64 = 11,
  TVMX_UINT32 = 12,
  TVMX_UINT64 = 13,
  TVMX_BFLOAT16 = 16
} tvmx_type;

/* Dense and row-major. `bytes` is the size of `data`, and must agree with the shape. */
typedef struct {
  const char* name;
  tvmx_type type;
  int rank;
  const int64_t* shape;
  const void* data;
  size_t bytes;
} tvmx_tensor;

typedef struct {
  size_t count;
  const tvmx_tensor* tensors;
} tvmx_list;

typedef struct tvmx_model tvmx_model;
typedef struct tvmx_state tvmx_state;
typedef struct tvmx_stream tvmx_stream;

/* The message of this thread's last failure. It is valid until the thread's next failure. */
const char* tvmx_last_error(void);

/* "float32" and so on, and the bytes of one element. An unknown type has a size of 0. */
const char* tvmx_type_name(tvmx_type type);
size_t tvmx_type_size(tvmx_type type);

/* `folder` is the export's folder `model`. It holds native code: open only what you trust. */
tvmx_status tvmx_open(const char* folder, tvmx_model** model);
void tvmx_close(tvmx_model* model);

/* Descriptions without data, which the model owns. A size or a rank that may vary is -1. */
const tvmx_list* tvmx_inputs(const tvmx_model* model);
const tvmx_list* tvmx_outputs(const tvmx_model* model);

/* 0 restores the default: one thread for each physical core, and the machine's memory. */
tvmx_status tvmx_set_threads(tvmx_model* model, int threads);
tvmx_status tvmx_set_memory_limit(tvmx_model* model, uint64_t bytes);

/* While a seed is set, random operators draw the same numbers in each run. */
tvmx_status tvmx_set_seed(tvmx_model* model, uint64_t seed);
tvmx_status tvmx_clear_seed(tvmx_model* model);

/* Inputs go by name, in any order. Several threads may run one model at once.
 * The outputs are in the order of tvmx_outputs, and stay valid until tvmx_free. */
tvmx_status tvmx_run(tvmx_model* model, const tvmx_tensor* inputs, size_t count,
                     tvmx_list** outputs);
void tvmx_free(tvmx_list* outputs);

/* A state keeps the outputs that --state or --tie tied to inputs, from one run to the next. It starts from
 * empty caches and zeros, and refuses a run that would make a cache longer than `length`, for which
 * 0 means 4096. One thread at a time may use a state. */
tvmx_status tvmx_state_open(tvmx_model* model, int64_t length, tvmx_state** state);
/* As tvmx_run, without the inputs and the outputs that are tied. */
tvmx_status tvmx_state_run(tvmx_state* state, const tvmx_tensor* inputs, size_t count,
                           tvmx_list** outputs);
int64_t tvmx_state_length(const tvmx_state* state);
void tvmx_state_reset(tvmx_state* state);
/* Forgets the positions from `length` on. Every tied input must be a cache that grows in place. */
tvmx_status tvmx_state_truncate(tvmx_state* state, int64_t length);
void tvmx_state_close(tvmx_state* state);

/* Streams need an export with --stream. One thread at a time may use a stream.
 * Each piece goes to tvmx_free. */

/* For inputs that are whole: runs the model's front, if it has one. Each tvmx_stream_next then
 * decodes `frames` more, and gives NULL after the last piece. With 0, pieces grow from 64 frames
 * to 256. */
tvmx_status tvmx_stream_start(tvmx_model* model, const tvmx_tensor* inputs, size_t count,
                              int64_t frames, tvmx_stream** stream);
tvmx_status tvmx_stream_next(tvmx_stream* stream, tvmx_list** piece);

/* For frames that arrive over time. The first pieces may be empty, and tvmx_stream_finish gives
 * what the layers' context held back. */
tvmx_status tvmx_stream_open(tvmx_model* model, tvmx_stream** stream);
tvmx_status tvmx_stream_push(tvmx_stream* stream, const tvmx_tensor* inputs, size_t count,
                             tvmx_list** piece);
tvmx_status tvmx_stream_finish(tvmx_stream* stream, tvmx_list** piece);

void tvmx_stream_close(tvmx_stream* stream);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif /* TVMX_H_ */
