/* One pool of threads per process, which shares out the blocks of a launch.
 *
 * The caller opens a job, works on it, closes it, and waits only for the workers that joined while it
 * was open. So a worker that wakes late costs nothing. A second caller works alone rather than wait.
 */

#define _GNU_SOURCE
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "runtime.h"

enum {
  MAX_WORKERS = 1023,
  CACHE_LINE = 64,
  STACK_BYTES = 8 << 20,
  CHUNKS_PER_THREAD = 32,
  JOIN_DELAY_NS = 1000,   /* a job that ends sooner is not worth moving between caches */
  IDLE_SPIN_NS = 100000,  /* spans the Python between two calls; a wake-up takes tens of microseconds */
  BUSY_SPIN_NS = 1000000, /* spans the others' last blocks */
};

/* Running blocks */

typedef struct {
  tl_block_task *task;
  const void *arguments;
  int64_t grid[3], count, scratch_bytes;
  int32_t threads;
  _Alignas(CACHE_LINE) _Atomic int64_t next;
  atomic_flag fault_lock;
  int64_t faulty_block;
  tl_fault fault;
} job;

typedef struct {
  job *job;
  int64_t block;
  jmp_buf escape;
} frame;

static _Thread_local frame *current_frame;
static _Thread_local int64_t scratch_capacity;
static pthread_key_t scratch_key; /* frees a thread's scratch when the thread ends */

static char *scratch_for(int64_t bytes) {
  void *memory = pthread_getspecific(scratch_key);
  if (!memory || bytes > scratch_capacity) {
    free(memory);
    if (posix_memalign(&memory, CACHE_LINE, bytes ? bytes : CACHE_LINE)) memory = NULL;
    pthread_setspecific(scratch_key, memory);
    scratch_capacity = bytes;
  }
  return memory;
}

/* Earlier blocks have all been claimed and still run, so the fault that is kept is the same every time. */
static void fail_block(int32_t status, const char *file, int32_t line, const char *message) {
  frame *frame = current_frame;
  job *job = frame->job;
  while (atomic_flag_test_and_set(&job->fault_lock)) sched_yield();
  if (!job->fault.status || frame->block < job->faulty_block) {
    job->fault = (tl_fault){status, line, file, message};
    job->faulty_block = frame->block;
  }
  atomic_flag_clear(&job->fault_lock);
  atomic_store(&job->next, job->count);
  _longjmp(frame->escape, 1);
}

__attribute__((noinline)) static void claim_blocks(job *job, frame *frame) {
  tl_block block = {.scratch = scratch_for(job->scratch_bytes), .fail = fail_block};
  if (!block.scratch) fail_block(TL_STATUS_NO_MEMORY, NULL, 0, "there is not enough memory for the kernel's tiles");
  const int64_t count = job->count, columns = job->grid[0], rows = job->grid[1];
  for (int64_t left = count; left > 0;) {
    /* Chunks make tiny blocks cheap, and shrink near the end so that uneven blocks balance. */
    int64_t chunk = count;
    if (job->threads > 1) chunk = (left < count / 8 ? left * 8 : count) / (job->threads * CHUNKS_PER_THREAD) + 1;
    const int64_t first = atomic_fetch_add_explicit(&job->next, chunk, memory_order_relaxed);
    if (first >= count) return;
    const int64_t stop = chunk < count - first ? first + chunk : count;
    block.index[0] = first % columns;
    block.index[1] = first / columns % rows;
    block.index[2] = first / columns / rows;
    for (frame->block = first; frame->block < stop; frame->block++) {
      job->task(job->arguments, &block);
      if (++block.index[0] < columns) continue;
      block.index[0] = 0;
      if (++block.index[1] < rows) continue;
      block.index[1] = 0;
      block.index[2]++;
    }
    left = count - stop;
  }
}

/* Rounding and the flushing of subnormals are per thread, and other libraries change them. */
#if defined(__x86_64__)
typedef uint32_t float_mode;
static float_mode enter_default_mode(void) {
  const float_mode mode = __builtin_ia32_stmxcsr(), standard = 0x1f80, status_flags = 0x3f;
  if ((mode & ~status_flags) == standard) return 0;
  __builtin_ia32_ldmxcsr(standard);
  return mode | 1u << 31;
}
static void restore_mode(float_mode mode) {
  if (mode) __builtin_ia32_ldmxcsr(mode & ~(1u << 31));
}
#else
typedef fenv_t float_mode;
static float_mode enter_default_mode(void) {
  float_mode mode;
  fegetenv(&mode);
  fesetenv(FE_DFL_ENV);
  return mode;
}
static void restore_mode(float_mode mode) { fesetenv(&mode); }
#endif

static void work_on(job *job) {
  const float_mode mode = enter_default_mode();
  frame frame;
  frame.job = job;
  frame.block = 0;
  current_frame = &frame;
  if (!_setjmp(frame.escape)) claim_blocks(job, &frame);
  restore_mode(mode);
}

/* Waiting */

typedef struct {
  _Alignas(CACHE_LINE) atomic_bool asleep;
  pthread_mutex_t lock;
  pthread_cond_t woken;
} sleeper;

static void init_sleeper(sleeper *sleeper) {
  atomic_store(&sleeper->asleep, 0);
  pthread_mutex_init(&sleeper->lock, NULL);
  pthread_cond_init(&sleeper->woken, NULL);
}

/* The sleeper sets `asleep`, checks its condition once more, and only then calls this. */
static void sleep_until_woken(sleeper *sleeper) {
  pthread_mutex_lock(&sleeper->lock);
  while (atomic_load(&sleeper->asleep)) pthread_cond_wait(&sleeper->woken, &sleeper->lock);
  pthread_mutex_unlock(&sleeper->lock);
}

static void wake(sleeper *sleeper) {
  pthread_mutex_lock(&sleeper->lock);
  atomic_store(&sleeper->asleep, 0);
  pthread_mutex_unlock(&sleeper->lock);
  pthread_cond_signal(&sleeper->woken);
}

static int64_t now_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

/* The pool */

typedef struct {
  sleeper sleeper;
  pthread_t thread;
  int32_t avoided_core;
} worker;

static struct {
  /* The job's number, how many workers it invites, whether it is open, and how many are inside it. */
  _Alignas(CACHE_LINE) _Atomic uint64_t state;
  job *job;
  _Alignas(CACHE_LINE) atomic_bool taken;
  int32_t worker_count;
  atomic_bool crowded; /* more threads than cores, so that a spinning one keeps another from working */
  sleeper caller;
  worker workers[MAX_WORKERS];
} pool;

enum { INSIDE = 0x7fff, OPEN = 0x8000 };
static uint32_t job_number(uint64_t state) { return state >> 32; }
static int32_t invited(uint64_t state) { return state >> 16 & 0xffff; }

static int is_invitation(uint64_t state, const worker *self, uint32_t last_job) {
  return job_number(state) != last_job && self - pool.workers < invited(state);
}

static uint32_t await_invitation(worker *self, uint32_t last_job) {
  for (int64_t start = now_ns(), idle_since = start;; relax()) {
    const uint64_t state = atomic_load(&pool.state);
    if (is_invitation(state, self, last_job)) return job_number(state);
    const int64_t now = now_ns();
    if (job_number(state) == last_job && state & (OPEN | INSIDE) && now - start < BUSY_SPIN_NS) idle_since = now;
    if (now - idle_since < IDLE_SPIN_NS && !atomic_load(&pool.crowded)) continue;
    atomic_store(&self->sleeper.asleep, 1);
    if (!is_invitation(atomic_load(&pool.state), self, last_job)) sleep_until_woken(&self->sleeper);
    atomic_store(&self->sleeper.asleep, 0);
    start = idle_since = now_ns();
  }
}

static int join(uint32_t number) {
  uint64_t state = atomic_load(&pool.state);
  while (job_number(state) == number && state & OPEN)
    if (atomic_compare_exchange_weak(&pool.state, &state, state + 1)) return 1;
  return 0;
}

static void *serve(void *self) {
#ifdef __linux__
  pthread_setname_np(pthread_self(), "tilery");
#endif
  for (uint32_t number = 0;;) {
    number = await_invitation(self, number);
    for (const int64_t start = now_ns(); now_ns() - start < JOIN_DELAY_NS;) relax();
    if (!join(number)) continue;
    work_on(pool.job);
    const uint64_t before = atomic_fetch_sub(&pool.state, 1);
    if ((before & (OPEN | INSIDE)) == 1 && atomic_load(&pool.caller.asleep)) wake(&pool.caller);
  }
  return NULL;
}

static long usable_cores(void) {
#ifdef __linux__
  cpu_set_t cores;
  if (!sched_getaffinity(0, sizeof cores, &cores)) return CPU_COUNT(&cores);
#endif
  return sysconf(_SC_NPROCESSORS_ONLN);
}

/* Linux tends to wake a thread on the core of the one that woke it, where it waits out a time slice. */
static void keep_off_this_core(worker *worker) {
#ifdef __linux__
  const int core = sched_getcpu();
  cpu_set_t others;
  if (core < 0 || core == worker->avoided_core || sched_getaffinity(0, sizeof others, &others)) return;
  worker->avoided_core = core;
  if (!atomic_load(&pool.crowded)) CPU_CLR(core, &others);
  if (CPU_COUNT(&others)) pthread_setaffinity_np(worker->thread, sizeof others, &others);
#endif
}

/* If the system refuses a thread, the others do its share. */
static void add_workers(int32_t wanted) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  sigset_t blocked, previous;
  sigfillset(&blocked);
  /* A crash must still reach its handler. */
  const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP};
  for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) sigdelset(&blocked, faults[i]);
  pthread_sigmask(SIG_SETMASK, &blocked, &previous);
  atomic_store(&pool.crowded, wanted >= usable_cores());
  for (; pool.worker_count < wanted; pool.worker_count++) {
    worker *worker = &pool.workers[pool.worker_count];
    init_sleeper(&worker->sleeper);
    worker->avoided_core = -1;
    if (pthread_create(&worker->thread, &attributes, serve, worker)) break;
    keep_off_this_core(worker);
  }
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
  pthread_attr_destroy(&attributes);
}

static void await_workers(void) {
  for (const int64_t start = now_ns(); atomic_load(&pool.state) & INSIDE;) {
    const int64_t waited = now_ns() - start;
    if (waited > BUSY_SPIN_NS || atomic_load(&pool.crowded)) {
      atomic_store(&pool.caller.asleep, 1);
      if (atomic_load(&pool.state) & INSIDE) sleep_until_woken(&pool.caller);
      atomic_store(&pool.caller.asleep, 0);
    } else {
      relax();
    }
  }
}

static void share(job *job, int32_t helpers) {
  if (helpers > pool.worker_count) add_workers(helpers);
  if (helpers > pool.worker_count) helpers = pool.worker_count;
  job->threads = helpers + 1;
  pool.job = job;
  const uint64_t number = job_number(atomic_load(&pool.state)) + 1;
  atomic_store(&pool.state, number << 32 | (uint64_t)helpers << 16 | OPEN);
  for (worker *worker = pool.workers; worker < pool.workers + helpers; worker++) {
    if (!atomic_load(&worker->sleeper.asleep)) continue;
    keep_off_this_core(worker);
    wake(&worker->sleeper);
  }
  work_on(job);
  if (atomic_fetch_sub(&pool.state, OPEN) & INSIDE) await_workers();
}

/* A forked child has none of the workers. */
static void forget_workers(void) {
  atomic_store(&pool.state, 0);
  atomic_store(&pool.taken, 0);
  pool.worker_count = 0;
  init_sleeper(&pool.caller);
}

__attribute__((constructor)) static void init_pool(void) {
  pthread_key_create(&scratch_key, free);
  pthread_atfork(NULL, NULL, forget_workers);
  forget_workers();
}

tl_fault tl_pool_run(int32_t threads, tl_block_task *task, const void *arguments, const int64_t grid[3],
                     int64_t scratch_bytes) {
  job job = {task, arguments, {grid[0], grid[1], grid[2]}, .scratch_bytes = scratch_bytes, .threads = 1,
             .fault_lock = ATOMIC_FLAG_INIT};
  if (grid[0] <= 0 || grid[1] <= 0 || grid[2] <= 0) return job.fault;
  if (__builtin_mul_overflow(grid[0], grid[1], &job.count) || __builtin_mul_overflow(job.count, grid[2], &job.count) ||
      job.count > INT64_MAX / 4)
    return (tl_fault){TL_STATUS_OUT_OF_BOUNDS, 0, NULL, "the grid has more than 2**61 blocks"};
  if (threads > MAX_WORKERS + 1) threads = MAX_WORKERS + 1;
  const int32_t helpers = (job.count < threads ? job.count : threads) - 1;
  if (helpers > 0 && !atomic_exchange(&pool.taken, 1)) {
    share(&job, helpers);
    atomic_store_explicit(&pool.taken, 0, memory_order_release);
  } else {
    work_on(&job);
  }
  return job.fault;
}
