/* What the rest of libcuda has to know of parking. */
#pragma once
#include "state.h"

/* Give a new context to the thread that serves checkpoint calls, starting that if need be. */
void serve_checkpoints(Context *context, bool under_mps);

/* Between these two no lock is granted. The first waits for as long as the process is locked. */
void begin_work(void);
int end_work(int result);

/* The second trap. It crashes a process whose memory is away, and is counted. */
void crash_if_parked(void);
