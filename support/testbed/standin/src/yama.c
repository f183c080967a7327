/* Preloaded to stand in for ptrace_scope=1: only a process that has allowed it can be seized.
 *
 * It leaves a file, named after its PID, in the folder STANDIN_YAMA. A real kernel also lets an
 * ancestor in, which gpusession's tracer never is.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SET_PTRACER = 0x59616d61, SEIZE = 0x4206 };

int prctl(int option, long a, long b, long c, long d) {
    if (option != SET_PTRACER) return syscall(SYS_prctl, option, a, b, c, d);
    char path[4096];
    snprintf(path, sizeof path, "%s/%d", getenv("STANDIN_YAMA"), getpid());
    a == -1 ? close(creat(path, 0666)) : unlink(path);
    return 0;
}

static int process_of(int thread) {
    char line[256];
    int pid = 0;
    snprintf(line, sizeof line, "/proc/%d/status", thread);
    FILE *status = fopen(line, "r");
    while (status && !pid && fgets(line, sizeof line, status)) sscanf(line, "Tgid: %d", &pid);
    if (status) fclose(status);
    return pid;
}

long ptrace(int request, int thread, void *address, void *data) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%d", getenv("STANDIN_YAMA"), process_of(thread));
    if (request == SEIZE && access(path, F_OK) != 0) return errno = EPERM, -1;
    return syscall(SYS_ptrace, request, thread, address, data);
}
