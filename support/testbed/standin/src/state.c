/* Accounting of memory across processes; state.h explains the scheme. */
#define _GNU_SOURCE
#include "state.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { HEARTBEAT_US = 5000, BACKOFF_US = 2000, ATTEMPTS = 200 };

Machine *machine;

/* Never closed: closing any descriptor of a file drops all the process's POSIX locks on it. */
static int descriptor = -1;

/* A forked child may close what it inherited, so it opens the file again. */
static void forget_descriptor(void) { descriptor = -1; }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_descriptor);
}

bool attach(void) {
    if (descriptor >= 0) return true;
    const char *path = getenv("STANDIN_STATE");
    int opened = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (opened < 0) return false;
    void *mapped = mmap(NULL, sizeof(Machine), PROT_READ | PROT_WRITE, MAP_SHARED, opened, 0);
    if (mapped == MAP_FAILED) return false;
    machine = mapped;
    descriptor = opened;
    return true;
}

int64_t context_count(void) {
    int64_t count = machine->context_count;
    return count < MAX_CONTEXTS ? count : MAX_CONTEXTS;
}

int64_t capacity(const Device *device) { return device->memory - device->reserved; }

Device *card_of(Device *device) {
    return device->parent == NONE ? device : &machine->devices[device->parent];
}

int bus_of(Device *device) { return 1 + (card_of(device) - machine->devices); }

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static struct flock lock_of(const Context *context) {
    return (struct flock){.l_type = F_WRLCK, .l_start = context - machine->contexts, .l_len = 1};
}

int holder(Context *context) {
    /* The OFD form of the question also reports the caller's own locks. */
    struct flock lock = lock_of(context);
    if (fcntl(descriptor, F_OFD_GETLK, &lock) != 0) abort();
    if (lock.l_type != F_UNLCK) {
        /* A stopped process has no heartbeat, so whoever sees it alive says so. */
        if (machine->linger_ns) context->seen_ns = now_ns();
        /* The kernel gives 0 for a process outside the caller's PID namespace. */
        return lock.l_pid > 0 ? lock.l_pid : context->pid;
    }
    if (now_ns() < context->seen_ns + machine->linger_ns) return NONE;
    retire(context); /* Spares later readers the system call. */
    return 0;
}

/* What everyone but one context has on a device, and what they have or are asking for. */
typedef struct {
    int64_t held, wanted;
    int active, active_or_starting;
} Load;

static Load load_on(const Device *device, const Context *except) {
    Load load = {.held = device->display, .wanted = device->display};
    for (int64_t i = 0, count = context_count(); i < count; i++) {
        Context *context = &machine->contexts[i];
        if (context->stage == STAGE_IDLE || context == except) continue;
        if (&machine->devices[context->device] != device || !holder(context)) continue;
        load.held += context->held;
        load.wanted += context->wanted;
        load.active += context->stage == STAGE_ACTIVE;
        load.active_or_starting++;
    }
    return load;
}

int64_t used(const Device *device) {
    /* The sum is no snapshot: it may see memory both before it is freed and after it is reused. */
    int64_t held = load_on(device, NULL).held;
    return held < capacity(device) ? held : capacity(device);
}

/* Nobody sees a process die, so lingering runs from the last sign of life. */
static void *heartbeat(void *record) {
    Context *context = record;
    for (;;) {
        context->seen_ns = now_ns();
        usleep(HEARTBEAT_US);
    }
    return NULL;
}

static void start_heartbeat(Context *context) {
    /* The thread inherits a full mask, so that signals still interrupt the program's threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    if (pthread_create(&thread, NULL, heartbeat, context) != 0) abort();
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

Context *enrol(const Device *device) {
    int64_t index = machine->context_count++;
    if (index >= MAX_CONTEXTS) return NULL;
    Context *context = &machine->contexts[index];
    struct flock lock = lock_of(context);
    if (fcntl(descriptor, F_SETLK, &lock) != 0) return NULL;
    context->device = device - machine->devices;
    context->pid = getpid();
    context->seen_ns = now_ns();
    if (machine->linger_ns) start_heartbeat(context);
    return context;
}

static void raise_peak(Device *device, int64_t bytes) {
    int64_t peak = device->peak;
    while (bytes > peak && !atomic_compare_exchange_weak(&device->peak, &peak, bytes)) continue;
}

static void record_peak(Device *device) {
    raise_peak(device, used(device));
    if (device->parent == NONE) return;
    int64_t total = 0;
    for (int i = machine->gpu_count; i < machine->device_count; i++)
        if (machine->devices[i].parent == device->parent) total += used(&machine->devices[i]);
    raise_peak(card_of(device), total);
}

static Verdict judge(const Device *device, int64_t bytes, int neighbours) {
    if (device->mode == MODE_EXCLUSIVE && neighbours) return BUSY;
    return bytes > capacity(device) ? NO_MEMORY : GRANTED;
}

/* Announce, then look: of two racing requests at least one sees the other, so both cannot take
 * the last bytes. One that is blocked only by an undecided request steps back and tries again,
 * though not for ever, since the other's process may be stopped. */
Verdict grow(Context *context, int64_t bytes) {
    Device *device = &machine->devices[context->device];
    int64_t stage = context->stage;
    Verdict verdict = NO_MEMORY;
    bool possible = bytes <= capacity(device) - context->held;
    for (int attempt = 0; possible && attempt < ATTEMPTS; attempt++) {
        int64_t wanted = context->wanted = context->held + bytes;
        if (stage == STAGE_IDLE) context->stage = STAGE_STARTING;
        Load others = load_on(device, context);
        verdict = judge(device, others.wanted + wanted, others.active_or_starting);
        if (verdict == GRANTED) {
            context->held = wanted;
            context->stage = STAGE_ACTIVE;
            record_peak(device);
            return GRANTED;
        }
        context->wanted = context->held;
        context->stage = stage;
        if (judge(device, others.held + wanted, others.active) != GRANTED) break;
        usleep(now_ns() % BACKOFF_US);
    }
    machine->refusals++;
    return verdict;
}

void shrink(Context *context, int64_t bytes) {
    context->held -= bytes;
    context->wanted -= bytes;
}

void retire(Context *context) {
    context->stage = STAGE_IDLE;
    context->held = 0;
    context->wanted = 0;
}
