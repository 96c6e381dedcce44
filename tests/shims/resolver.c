/* Preloaded in place of the system's resolver, so that no query leaves the process. The first
 * letter in the file $RESOLVER_STATE says what it does: w(orks), u(nknown name), d(own) or
 * s(ilent). While it works, every name is 127.0.0.1. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* A library that cannot be preloaded is skipped, so tests look for this line first. */
__attribute__((constructor)) static void announce(void) {
    fputs("the resolver is a fake\n", stderr);
}

static char state(void) {
    char letter = 'd';
    int file = open(getenv("RESOLVER_STATE"), O_RDONLY);
    if (file >= 0) {
        letter = read(file, &letter, 1) == 1 ? letter : 'd';
        close(file);
    }
    return letter;
}

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                struct addrinfo **found) {
    (void)name;
    __typeof__(getaddrinfo) *real = dlsym(RTLD_NEXT, "getaddrinfo");
    char letter;
    while ((letter = state()) == 's') {
        usleep(200000);
    }
    if (letter == 'w') {
        return real("127.0.0.1", service, hints, found);
    }
    return letter == 'u' ? EAI_NONAME : EAI_AGAIN;
}
