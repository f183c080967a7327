/* Preloaded when the tests themselves run in a container.
 *
 * A real driver reports the PIDs of the host, but the stand-in reports those of the tests' own
 * namespace. So that namespace is given the host's number, and any further one keeps its own.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

int stat64(const char *path, struct stat64 *found) {
    if (fstatat64(AT_FDCWD, path, found, 0) != 0) return -1;
    const char *ours = getenv("STANDIN_PID_NAMESPACE");
    if (ours && strcmp(path, "/proc/self/ns/pid") == 0 && found->st_ino == strtoull(ours, NULL, 10))
        found->st_ino = 0xEFFFFFFC;
    return 0;
}
