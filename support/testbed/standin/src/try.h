#pragma once

/* Pass a non-zero result code up to the caller. */
#define TRY(call)                      \
    do {                               \
        int failure_ = (call);         \
        if (failure_) return failure_; \
    } while (0)
