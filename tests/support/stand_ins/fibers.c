/* Runs a GPU kernel on this CPU. Each thread of a block is a fiber, which runs until it has to wait.
 * Odd blocks run their threads backwards, so that a missing barrier shows in one direction or the other. */
#undef _FORTIFY_SOURCE
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "fibers.h"

enum { MAX_THREADS = 1024, STACK_BYTES = 1 << 18, SHARED_BYTES = 1 << 16 };
enum state { READY, AT_BARRIER, AT_SHUFFLE, DONE };

static struct fiber {
    jmp_buf place;
    enum state state;
    int source;
    unsigned long given, received;
} fibers[MAX_THREADS];

static jmp_buf scheduler;
static int current, started, warp_size;
static void (*entry)(void **);
static void **arguments;
static const char *failure;

struct fiber_index fiber_block, fiber_thread;
unsigned char fiber_shared[SHARED_BYTES] __attribute__((aligned(16)));

static void wait_as(enum state state) {
    fibers[current].state = state;
    if (!_setjmp(fibers[current].place)) _longjmp(scheduler, 1);
}

static void live(void) {
    for (;;) {
        wait_as(DONE);
        entry(arguments);
    }
}

/* swapcontext makes a system call, so it only gives each fiber its stack. */
static void resume(int thread) {
    static ucontext_t context;
    current = thread;
    if (_setjmp(scheduler)) return;
    if (current < started) _longjmp(fibers[current].place, 1);
    getcontext(&context);
    context.uc_stack.ss_sp = malloc(context.uc_stack.ss_size = STACK_BYTES);
    makecontext(&context, live, 0);
    started++;
    setcontext(&context);
}

void fiber_barrier(void) { wait_as(AT_BARRIER); }
void fiber_yield(void) { wait_as(READY); }
void fiber_fail(const char *reason) { failure = reason; }
int fiber_lane(void) { return current % warp_size; }
int fiber_warp_size(void) { return warp_size; }

unsigned long fiber_shuffle(unsigned long value, int lane) {
    fibers[current].given = value;
    fibers[current].source = lane < 0 || lane >= warp_size ? current : current - fiber_lane() + lane;
    wait_as(AT_SHUFFLE);
    return fibers[current].received;
}

/* Lets a warp go on if all of it is at a shuffle. A lane that does not exist gives rubbish. */
static int finish_shuffle(int first, int count) {
    const int end = first + warp_size < count ? first + warp_size : count;
    for (int t = first; t < end; t++)
        if (fibers[t].state != AT_SHUFFLE) return 0;
    for (int t = first; t < end; t++) {
        fibers[t].received = fibers[t].source < end ? fibers[fibers[t].source].given : 0x7fc17fc17fc17fc1;
        fibers[t].state = READY;
    }
    return 1;
}

static void run_block(const unsigned *block, int count, int backwards) {
    const int warps = (count + warp_size - 1) / warp_size;
    for (int t = 0; t < count; t++) fibers[t].state = READY;
    for (;;) {
        int in_state[4] = {0};
        for (int w = 0; w < warps; w++) {
            const int first = (backwards ? warps - 1 - w : w) * warp_size;
            do
                for (int lane = 0; lane < warp_size; lane++) {
                    const int t = first + (backwards ? warp_size - 1 - lane : lane);
                    if (t >= count || fibers[t].state != READY) continue;
                    fiber_thread = (struct fiber_index){t % block[0], t / block[0] % block[1], t / block[0] / block[1]};
                    resume(t);
                }
            while (finish_shuffle(first, count));
        }
        for (int t = 0; t < count; t++) in_state[fibers[t].state]++;
        if (in_state[DONE] == count) return;
        if (in_state[READY]) continue;
        if (in_state[AT_BARRIER] != count) {
            failure = "only some threads reach a barrier or a shuffle";
            started = 0; /* Those fibers are lost. */
            return;
        }
        for (int t = 0; t < count; t++) fibers[t].state = READY;
    }
}

const char *fiber_launch(void (*kernel)(void **), void **values, const unsigned *grid, const unsigned *block,
                         unsigned shared_bytes, int lanes) {
    const int count = block[0] * block[1] * block[2];
    if (count > MAX_THREADS || shared_bytes > SHARED_BYTES) return "the block is too large";
    entry = kernel, arguments = values, warp_size = lanes, failure = NULL;
    while (started < count) resume(started);
    int backwards = 0;
    for (unsigned z = 0; z < grid[2]; z++)
        for (unsigned y = 0; y < grid[1]; y++)
            for (unsigned x = 0; x < grid[0] && !failure; x++, backwards = !backwards) {
                fiber_block = (struct fiber_index){x, y, z};
                memset(fiber_shared, 0xff, shared_bytes);
                run_block(block, count, backwards);
            }
    return failure;
}
