/* Hangs that involve no known library, and healthy programs that look like them, as argv[1] names.
 * A comment that starts with @ marks a line for the tests. */
#include <netinet/in.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define APART __attribute__((noinline))
#define IS(name) (strcmp(argv[1], name) == 0)

static pthread_mutex_t locks[2] = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER};
static pthread_barrier_t both;
static volatile long flag, steps;

APART static void *takes_both(void *first) {
    pthread_mutex_lock(locks + (first != NULL));
    pthread_barrier_wait(&both);
    if (!first) dprintf(STDOUT_FILENO, "0 %d\n", getpid());
    steps += pthread_mutex_lock(locks + (first == NULL)); /* @lock */
    return NULL;
}

APART static void *counts_in_naps(void *none) {
    for (;;) usleep(20000), steps++;
    return none;
}

APART static void *beats(void *none) {
    for (int beat = 0; beat < 10000; beat++) usleep(20000);
    return none;
}

APART static void spins(void) {
    while (!flag) continue; /* @spins */
}

APART static void naps_on_a_flag(void) {
    while (!flag) usleep(20000); /* @flag */
}

int main(int argc, char **argv) {
    pthread_t thread;
    int pair[2];
    alarm(170); /* Ends the job if the test does not. */
    if (IS("deadlock")) {
        pthread_barrier_init(&both, NULL, 2);
        pthread_create(&thread, NULL, beats, NULL);
        pthread_create(&thread, NULL, takes_both, locks);
        takes_both(NULL);
    }
    dprintf(STDOUT_FILENO, "0 %d\n", getpid());
    if (IS("socket") && !socketpair(AF_UNIX, SOCK_STREAM, 0, pair)) steps = read(pair[0], &argc, 1); /* @socket */
    if (IS("spins")) spins();
    if (IS("flag")) naps_on_a_flag();
    if (IS("counts")) counts_in_naps(NULL);
    if (IS("accepts")) {
        struct sockaddr_in loopback = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
        int server = socket(AF_INET, SOCK_STREAM, 0);
        if (!bind(server, (struct sockaddr *)&loopback, sizeof loopback) && !listen(server, 1)) accept(server, NULL, NULL);
    }
    return 1;
}
