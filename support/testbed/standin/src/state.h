/* The machine that all processes share: one mapped file, which state.py creates and mirrors.
 *
 * There is no mutex, since any process may be stopped or killed between any two instructions.
 * Each process accounts for its memory in records of its own, and holds a POSIX lock on the byte
 * of the file that has the record's number. Such a lock ends with its process and, unlike flock,
 * does not pass to a forked child. Records are never reused, so none can change hands under a
 * reader.
 */
#pragma once
#include <stdbool.h>
#include <stdint.h>

enum { MAX_DEVICES = 128, MAX_CONTEXTS = 1 << 18, NONE = -1 };
enum { MODE_DEFAULT = 0, MODE_PROHIBITED = 2, MODE_EXCLUSIVE = 3 };
enum { PIDS_HOST, PIDS_HIDDEN, PIDS_FOREIGN };
enum { STAGE_IDLE, STAGE_STARTING, STAGE_ACTIVE };

typedef _Atomic int64_t Shared;

/* A card or a MIG slice. Cards come first, in NVML's order. */
typedef struct {
    Shared memory, reserved, major, minor, mode, display, speed, lost, unified;
    Shared parent, slices, nvlink, pcie_switch, peak, file_cache, borrowed, jetson;
    char uuid[48], name[96];
} Device;

/* One process on one device. `wanted` runs ahead of `held` while an allocation is undecided. */
typedef struct {
    Shared stage, device, pid, held, wanted, seen_ns, worked_us, load;
    /* The last process that has asked NVML for the list that this one belongs in. */
    Shared reader;
    /* For parking: see checkpoint.c. A caller sets `command`, and the process's thread clears it. */
    Shared parking, parked_bytes, managed, server, command, result;
} Context;

typedef struct {
    Shared gpu_count, device_count, context_bytes, pids, process_list, process_memory;
    Shared init_error, cuda_version, linger_ns, refusals, context_count;
    Shared checkpoint_us, parks, traps, wide_entries, cuda_error;
    Shared stall_command, stall_moment, stalled;
    char driver[80], unsupported[2048];
    Device devices[MAX_DEVICES];
    Context contexts[MAX_CONTEXTS];
} Machine;

typedef enum { GRANTED, NO_MEMORY, BUSY } Verdict;

extern Machine *machine;

/* Map the state file; false if the environment names none. */
bool attach(void);

int64_t context_count(void);
int64_t capacity(const Device *device);
int64_t used(const Device *device);
Device *card_of(Device *device);
int bus_of(Device *device);

/* The PID of a record's process; 0 if that is dead, NONE if dead with its memory still in use. */
int holder(Context *context);

/* A new idle record that belongs to this process, or NULL. */
Context *enrol(const Device *device);

/* Take more memory, starting the context if it is idle. One thread at a time for each record. */
Verdict grow(Context *context, int64_t bytes);
void shrink(Context *context, int64_t bytes);
void retire(Context *context);
