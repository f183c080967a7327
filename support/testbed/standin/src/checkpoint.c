/* libcuda: parking, with both of its traps.
 *
 * As in the real driver, a thread of the process itself does the work, so a caller hangs if that
 * thread is held. A restore without room fails, and fails for good. Work waits while the process is
 * locked, and any other call crashes it while its memory is away.
 */
#define _GNU_SOURCE
#include "checkpoint.h"

#include <errno.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "cuda.h"

enum { RUNNING, LOCKED, CHECKPOINTED, FAILED };
enum { NO_COMMAND, GET_STATE, LOCK, CHECKPOINT, RESTORE, UNLOCK };
enum { BEFORE, DURING, AFTER };
enum { OPERATING_SYSTEM = 304, ILLEGAL_STATE = 401 };

/* Only a process's first context is parked. One that has a second is refused. */
static Context *_Atomic own;
static _Atomic bool is_client_of_mps, has_several;
static _Atomic int working;

static void forget_context(void) {
    own = NULL;
    working = 0;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_context);
}

/* Stands still at the point that a test has named, until the test lets it go on. */
static void stall_if_asked(int command, int moment) {
    while (machine->stall_command == command && machine->stall_moment == moment) {
        machine->stalled = 1;
        usleep(1000);
    }
}

static int checkpoint(void) {
    if (own->managed || has_several) return NOT_SUPPORTED;
    own->parking = CHECKPOINTED;
    usleep(machine->checkpoint_us);
    own->parked_bytes = own->held;
    retire(own);
    machine->parks++;
    return SUCCESS;
}

static int restore(void) {
    if (own->parked_bytes && grow(own, own->parked_bytes) != GRANTED) {
        own->parking = FAILED;
        machine->traps++;
        return OUT_OF_MEMORY;
    }
    usleep(machine->checkpoint_us);
    own->parking = LOCKED;
    return SUCCESS;
}

static int obey(int command) {
    static const int needed[] = {
        [LOCK] = RUNNING, [CHECKPOINT] = LOCKED, [RESTORE] = CHECKPOINTED, [UNLOCK] = LOCKED};
    if (command == GET_STATE) return SUCCESS;
    if (own->parking == FAILED) return OPERATING_SYSTEM;
    if (own->parking != needed[command]) return ILLEGAL_STATE;
    if (command == CHECKPOINT) return checkpoint();
    if (command == RESTORE) return restore();
    if (is_client_of_mps) return NOT_SUPPORTED;
    own->parking = command == LOCK ? LOCKED : RUNNING;
    while (command == LOCK && working) usleep(100);
    return SUCCESS;
}

static void *serve(void *unused) {
    own->server = syscall(SYS_gettid);
    for (;;) {
        syscall(SYS_futex, &own->command, FUTEX_WAIT, NO_COMMAND, NULL);
        if (own->command == NO_COMMAND) continue;
        own->result = obey(own->command);
        stall_if_asked(own->command, DURING);
        own->command = NO_COMMAND;
    }
    return NULL;
}

void serve_checkpoints(Context *context, bool under_mps) {
    has_several = own != NULL;
    if (own || machine->checkpoint_us == NONE) return;
    own = context;
    is_client_of_mps = under_mps;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    pthread_create(&thread, NULL, serve, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    while (!context->server) usleep(100);
}

void begin_work(void) {
    for (;;) {
        while (own && own->parking != RUNNING) usleep(1000);
        working++;
        if (!own || own->parking == RUNNING) return;
        working--;
    }
}

int end_work(int result) {
    working--;
    return result;
}

void crash_if_parked(void) {
    if (!own || own->parking < CHECKPOINTED) return;
    machine->traps++;
    signal(SIGSEGV, SIG_DFL);
    raise(SIGSEGV);
}

static int find(int pid, Context **found) {
    if (!attach() || machine->checkpoint_us == NONE) return NOT_SUPPORTED;
    if (kill(pid, 0) != 0) return errno == EPERM ? OPERATING_SYSTEM : INVALID_VALUE;
    for (int64_t i = context_count() - 1; i >= 0; i--) {
        *found = &machine->contexts[i];
        if ((*found)->pid == pid && (*found)->server && holder(*found) > 0) return SUCCESS;
    }
    return NOT_INITIALIZED;
}

static int wait_for_thread(Context *context) {
    while (context->command != NO_COMMAND) {
        if (holder(context) <= 0) return OPERATING_SYSTEM;
        usleep(500);
    }
    return SUCCESS;
}

static int send(int pid, int command, int *state) {
    Context *context;
    TRY(find(pid, &context));
    TRY(wait_for_thread(context)); /* An earlier caller may have died. */
    stall_if_asked(command, BEFORE);
    context->command = command;
    syscall(SYS_futex, &context->command, FUTEX_WAKE, 1);
    TRY(wait_for_thread(context));
    stall_if_asked(command, AFTER);
    if (state) *state = context->parking;
    return context->result;
}

int cuCheckpointProcessGetRestoreThreadId(int pid, int *thread) {
    Context *context;
    TRY(find(pid, &context));
    *thread = context->server;
    return SUCCESS;
}

int cuCheckpointProcessGetState(int pid, int *state) { return send(pid, GET_STATE, state); }
int cuCheckpointProcessLock(int pid, void *options) { return send(pid, LOCK, NULL); }
int cuCheckpointProcessCheckpoint(int pid, void *options) { return send(pid, CHECKPOINT, NULL); }
int cuCheckpointProcessRestore(int pid, void *options) { return send(pid, RESTORE, NULL); }
int cuCheckpointProcessUnlock(int pid, void *options) { return send(pid, UNLOCK, NULL); }
