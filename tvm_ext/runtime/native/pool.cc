// One pool of threads for the process, behind TVM's hook for parallel loops.
//
// It needs TVM's C API and POSIX threads, and neither Python nor the C++ library. A program calls
// tvm_ext_pool_install before it loads a model, and puts each run between tvm_ext_pool_enter and
// tvm_ext_pool_leave. Kernels that run outside such a pair stay on TVM's own pool.
//
// A caller offers its loop to idle workers and starts on it at once. Whoever is free claims the
// next task, so a worker that is asleep, or has no core, is never waited for.

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/runtime/c_backend_api.h>
#include <unistd.h>

#include <atomic>

#include "rerun.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace {

constexpr int kMaxThreads = 256;
constexpr int kFineTasks = 4;  // for each thread, while threads finish far apart
constexpr int64_t kMicrosecond = 1000;
constexpr int64_t kPausing = 4 * kMicrosecond;  // a longer wait lets other threads have the core
constexpr int64_t kWorkerSpin = 2000 * kMicrosecond;  // bridges a model's serial kernels
constexpr int64_t kCallerSpin = 300 * kMicrosecond;
constexpr int64_t kSignalInterval = 200000 * kMicrosecond;

int Min(int a, int b) { return a < b ? a : b; }
int Max(int a, int b) { return a > b ? a : b; }

int64_t Now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * int64_t{1000000000} + time.tv_nsec;
}

void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// The CPUs on which a thread may run.
struct Affinity {
#ifdef __linux__
  cpu_set_t cpus;

  // Gives their number.
  int Read() { return sched_getaffinity(0, sizeof cpus, &cpus) ? kMaxThreads : CPU_COUNT(&cpus); }

  void Follow(const Affinity& other) {
    if (CPU_EQUAL(&cpus, &other.cpus)) return;
    cpus = other.cpus;
    sched_setaffinity(0, sizeof cpus, &cpus);
  }
#else
  int Read() { return kMaxThreads; }
  void Follow(const Affinity&) {}
#endif
};

// Decides how finely loops are cut. One task for each thread is quickest on equal cores, since a
// kernel packs its operands again in each task. On unequal ones, the quicker must take more.
class Grain {
 public:
  int TasksPerThread() const { return fine_periods_ ? kFineTasks : 1; }

  // Of a loop that took `elapsed`, some thread had nothing to do for the last `tail`.
  void Record(int64_t elapsed, int64_t tail) {
    elapsed_ += elapsed;
    if (elapsed > kLongLoop) tails_ += tail;
    if (elapsed_ < kPeriod) return;
    if (fine_periods_) {
      --fine_periods_;
    } else if (tails_ > elapsed_ / 4) {
      fine_periods_ = kFinePeriods;
    }
    elapsed_ = tails_ = 0;
  }

 private:
  static constexpr int64_t kLongLoop = 200 * kMicrosecond, kPeriod = 20000 * kMicrosecond;
  static constexpr int kFinePeriods = 8;
  int64_t elapsed_ = 0, tails_ = 0;
  int fine_periods_ = 0;
};

// One parallel loop. It lives on its caller's stack.
struct alignas(64) Job {
  FTVMParallelLambda body;
  void* closure;
  TVMParallelGroupEnv group;
  const Affinity* affinity;
  int threads;
  std::atomic<int64_t> first_idle;
  std::atomic<TVMFFIObjectHandle> error;
  std::atomic<bool> claimed[kMaxThreads * kFineTasks];

  // Each seat starts at the same part of every loop, which its core is likely to have cached.
  void Work(int seat) {
    int tasks = group.num_task, first = seat * tasks / threads;
    for (int n = 0; n < tasks; ++n) {
      int task = (first + n) % tasks;
      if (claimed[task].load(std::memory_order_relaxed) || claimed[task].exchange(true)) continue;
      if (body(task, &group, closure) != 0) KeepRaisedError();
    }
    int64_t never = 0;
    if (!first_idle.load()) first_idle.compare_exchange_strong(never, Now());
  }

  void KeepRaisedError() {
    TVMFFIObjectHandle raised = nullptr, none = nullptr;
    TVMFFIErrorMoveFromRaised(&raised);
    if (!raised) {
      TVMFFIErrorSetRaisedFromCStr("RuntimeError", "a parallel loop failed");
      TVMFFIErrorMoveFromRaised(&raised);
    }
    if (!error.compare_exchange_strong(none, raised)) TVMFFIObjectDecRef(raised);
  }
};

struct alignas(128) Worker {
  // 0 while idle; a job's address while that is on offer; the address plus kTaken while at work.
  static constexpr uintptr_t kTaken = 1;
  std::atomic<uintptr_t> mailbox;
  std::atomic<int> sleepers;
  pthread_mutex_t mutex;
  pthread_cond_t changed;

  void Reset() {
    mailbox = 0;
    sleepers = 0;
    pthread_mutex_init(&mutex, nullptr);
    pthread_cond_init(&changed, nullptr);
  }

  bool Replace(uintptr_t expected, uintptr_t next) {
    return mailbox.compare_exchange_strong(expected, next);
  }

  void WaitWhile(uintptr_t state, int64_t spin) {
    for (int64_t start = Now(), waited = 0; waited < spin; waited = Now() - start) {
      if (mailbox != state) return;
      waited < kPausing ? Pause() : void(sched_yield());
    }
    pthread_mutex_lock(&mutex);
    ++sleepers;
    while (mailbox == state) pthread_cond_wait(&changed, &mutex);
    --sleepers;
    pthread_mutex_unlock(&mutex);
  }

  void Wake() {
    if (!sleepers) return;
    // Once the mutex has been free, a sleeper either waits or is yet to read the mailbox.
    pthread_mutex_lock(&mutex);
    pthread_mutex_unlock(&mutex);
    pthread_cond_broadcast(&changed);
  }
};

// OpenMP's GOMP_parallel: runs the function on so many threads, the caller among them.
using Team = void (*)(void (*function)(void*), void* argument, unsigned threads, unsigned flags);

struct Caller {
  int depth;    // of tvm_ext_pool_enter
  int threads;  // asked for
  int cpus;     // in `affinity`, or 0 until this run's first parallel loop
  int tasks;    // that the next loop was told to expect, or 0
  int64_t signals_due;  // when to look for them next, or 0 at the start of a run
  int (*is_stopped)();  // the caller's own test, or null
  Team team;            // threads that it lends us in place of the workers, or null
  Affinity affinity;
  Grain grain;
};

Worker workers[kMaxThreads - 1];
std::atomic<int> started, callers;
std::atomic<bool> is_starting;
int capacity;
thread_local Caller caller;

void* Serve(void* argument) {
  Worker& self = *static_cast<Worker*>(argument);
  Affinity affinity{};
  affinity.Read();
  for (;;) {
    self.WaitWhile(0, kWorkerSpin);
    uintptr_t offer = self.mailbox;
    if (!offer || !self.Replace(offer, offer + Worker::kTaken)) continue;
    Job& job = *reinterpret_cast<Job*>(offer);
    affinity.Follow(*job.affinity);
    job.Work(1 + (&self - workers) % (job.threads - 1));
    self.mailbox = 0;
    self.Wake();
  }
}

// Whether the worker of that number runs. Where the system allows no more, loops make do.
bool Start(int number) {
  if (number < started) return true;
  if (is_starting.exchange(true)) return false;
  if (number == started) {
    workers[number].Reset();
    // Signals are the application's: a worker inherits a mask that blocks them.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    if (pthread_create(&thread, nullptr, Serve, &workers[number]) == 0) {
#ifdef __linux__
      pthread_setname_np(thread, "tvm-ext");
#endif
      pthread_detach(thread);
      ++started;
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }
  is_starting = false;
  return number < started;
}

// A child has only the thread that forked. It starts workers of its own when it needs them.
void ForgetOtherThreads() {
  started = 0;
  is_starting = false;
  callers = caller.depth > 0;
}

// How many threads may compute at once, callers included.
int Limit(Caller& self) {
  if (!self.cpus) self.cpus = self.affinity.Read();
  return Min(Min(Max(capacity, self.threads), self.cpus), kMaxThreads);
}

// The caller's equal share of them.
int Share(Caller& self) {
  return self.threads == 1 ? 1 : Max(1, Min(self.threads, Limit(self) / callers));
}

int Tasks(Caller& self, int threads) {
  return threads == 1 ? 1 : threads * self.grain.TasksPerThread();
}

void WorkWithWorkers(Caller& self, Job& job) {
  auto offer = reinterpret_cast<uintptr_t>(&job);
  Worker* helpers[kMaxThreads];
  int count = 0, usable = Limit(self) - callers;
  for (int n = 0; n < usable && count < job.threads - 1 && Start(n); ++n) {
    if (!workers[n].Replace(0, offer)) continue;
    workers[n].Wake();
    helpers[count++] = &workers[n];
  }
  job.Work(0);
  for (int n = 0; n < count; ++n) {
    if (!helpers[n]->Replace(offer, 0)) helpers[n]->WaitWhile(offer + Worker::kTaken, kCallerSpin);
  }
}

void WorkInTeam(Team team, Job& job) {
  struct Seats {
    Job& job;
    pthread_t caller;
    std::atomic<int> taken;
  } seats{job, pthread_self(), {0}};
  auto work = [](void* argument) {
    Seats& own = *static_cast<Seats*>(argument);
    own.job.Work(pthread_equal(pthread_self(), own.caller) ? 0 : ++own.taken);
  };
  team(work, &seats, job.threads, 0);
}

int Launch(FTVMParallelLambda body, void* closure, int tasks) {
  Caller& self = caller;
  if (!self.depth || tasks) return TVMBackendParallelLaunch(body, closure, tasks);
  int threads = Share(self);
  tasks = self.tasks ? self.tasks : Tasks(self, threads);
  self.tasks = 0;
  if (threads == 1 || tasks == 1) {
    TVMParallelGroupEnv alone{nullptr, 1};
    return body(0, &alone, closure);
  }

  Job job;
  job.body = body;
  job.closure = closure;
  job.group = {nullptr, tasks};
  job.affinity = &self.affinity;
  job.threads = threads;
  job.first_idle.store(0, std::memory_order_relaxed);
  job.error.store(nullptr, std::memory_order_relaxed);
  for (int n = 0; n < tasks; ++n) job.claimed[n].store(false, std::memory_order_relaxed);

  int64_t start = Now();
  self.team ? WorkInTeam(self.team, job) : WorkWithWorkers(self, job);
  int64_t end = Now();
  self.grain.Record(end - start, end - job.first_idle);

  TVMFFIObjectHandle error = job.error;
  if (!error) return 0;
  TVMFFIErrorSetRaised(error);
  TVMFFIObjectDecRef(error);
  return -1;
}

// Tasks need not run at the same time here, so they cannot wait for one another.
int Barrier(int task, TVMParallelGroupEnv* group) {
  if (group->sync_handle) return TVMBackendParallelBarrier(task, group);
  if (group->num_task == 1) return 0;
  auto* job = reinterpret_cast<Job*>(reinterpret_cast<char*>(group) - offsetof(Job, group));
  TVMFFIErrorSetRaisedFromCStr("RuntimeError", "a kernel with a barrier needs threads=1");
  job->KeepRaisedError();
  return -1;
}

// Lets Python's handlers run, so that Ctrl-C ends a long run. They need Python's lock, which other
// threads may hold, so this is done seldom, and only on the one thread that handles signals.
bool IsInterrupted() {
  Caller& self = caller;
  int64_t now = Now();
  int64_t interval = self.is_stopped ? kSignalInterval / 10 : kSignalInterval;
  if (!self.signals_due) self.signals_due = now + interval;
  if (now < self.signals_due) return false;
  self.signals_due = now + interval;
  if (syscall(SYS_gettid) == getpid() && TVMFFIEnvCheckSignals()) {
    TVMFFIErrorSetRaisedFromCStr("EnvErrorAlreadySet", "");
    return true;
  }
  if (!self.is_stopped || !self.is_stopped()) return false;
  TVMFFIErrorSetRaisedFromCStr("RuntimeError", "the run was stopped");
  return true;
}

// The virtual machine calls this in each turn of a model's loop.
int ReadCondition(void* original, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  if (IsInterrupted()) return -1;
  return TVMFFIFunctionCall(original, const_cast<TVMFFIAny*>(arguments), count, result);
}

// A kernel cuts its work into this many pieces, just before it launches them.
int NumThreads(void* original, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  Caller& self = caller;
  if (!self.depth) {
    return TVMFFIFunctionCall(original, const_cast<TVMFFIAny*>(arguments), count, result);
  }
  if (IsInterrupted()) return -1;
  result->type_index = kTVMFFIInt;
  result->zero_padding = 0;
  result->v_int64 = self.tasks = Tasks(self, Share(self));
  return 0;
}

// `ours` gets the function that it replaces as its first argument.
int Replace(const char* text, TVMFFISafeCallType ours) {
  TVMFFIByteArray name{text, strlen(text)};
  TVMFFIObjectHandle original = nullptr, function = nullptr;
  return TVMFFIFunctionGetGlobal(&name, &original) ||
         TVMFFIFunctionCreate(original, ours, nullptr, &function) ||
         TVMFFIFunctionSetGlobal(&name, function, /*allow_override=*/1);
}

}  // namespace

// Call it once. Callers and workers together keep to `threads` cores, unless one run asks for
// more. Gives 0, or -1 with TVM's error raised.
EXPORTED int tvm_ext_pool_install(int threads) {
  capacity = threads;
  pthread_atfork(nullptr, nullptr, ForgetOtherThreads);
  bool failed = rerun::Register() || Replace("runtime.NumThreads", NumThreads) ||
                Replace("vm.builtin.read_if_cond", ReadCondition) ||
                TVMFFIEnvModRegisterContextSymbol("__TVMBackendParallelLaunch",
                                                  reinterpret_cast<void*>(Launch)) ||
                TVMFFIEnvModRegisterContextSymbol("__TVMBackendParallelBarrier",
                                                  reinterpret_cast<void*>(Barrier));
  return failed ? -1 : 0;
}

// Until it leaves, the calling thread's kernels use at most `threads` threads, itself included.
EXPORTED void tvm_ext_pool_enter(int threads) {
  Caller& self = caller;
  if (!self.depth++) ++callers;
  self.threads = Max(threads, 1);
  self.cpus = self.tasks = 0;
  self.signals_due = 0;
}

// This thread's runs end with an error once `is_stopped` says so. Null takes the test away.
EXPORTED void tvm_ext_pool_stop_when(int (*is_stopped)()) { caller.is_stopped = is_stopped; }

// This thread's loops run on that team. Null gives them back to the workers.
EXPORTED void tvm_ext_pool_borrow(Team team) { caller.team = team; }

EXPORTED void tvm_ext_pool_leave() {
  if (!--caller.depth) --callers;
}
