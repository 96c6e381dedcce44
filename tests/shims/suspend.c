/* Preloaded to show a process the clocks of a machine that has been suspended, for as many seconds
 * as the file $SUSPENDED has bytes. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    __typeof__(clock_gettime) *real = dlsym(RTLD_NEXT, "clock_gettime");
    int result = real(clock, time);
    struct stat file;
    if ((clock == CLOCK_REALTIME || clock == CLOCK_BOOTTIME) &&
        stat(getenv("SUSPENDED"), &file) == 0) {
        time->tv_sec += file.st_size;
    }
    return result;
}
