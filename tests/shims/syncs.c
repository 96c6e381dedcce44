/* Preloaded to print "synced INODE PATH" for each fsync, with the path that the file has then. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

int fsync(int descriptor) {
    __typeof__(fsync) *real = dlsym(RTLD_NEXT, "fsync");
    char link[64], path[PATH_MAX] = {0};
    struct stat file;
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, path, sizeof path - 1) > 0 && fstat(descriptor, &file) == 0) {
        dprintf(STDERR_FILENO, "synced %lu %s\n", (unsigned long)file.st_ino, path);
    }
    return real(descriptor);
}
