/* Two OpenMP threads. With "lock", the second waits for a lock that the first holds; with "work", it computes.
 * Either way the first waits at the end of the region. With "sleep" the first sleeps in the region, and the second waits
 * at its end. With "idle" the first sleeps after the region. */
#include <omp.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static volatile long work;

__attribute__((noinline)) static void sleep_for_ever(void) {
    dprintf(STDOUT_FILENO, "0 %d\n", getpid());
    for (;;) pause(); /* @sleep */
}

int main(int argc, char **argv) {
    omp_lock_t lock;
    omp_init_lock(&lock);
    omp_set_lock(&lock);
    if (strcmp(argv[1], "sleep") == 0 || strcmp(argv[1], "idle") == 0) {
#pragma omp parallel num_threads(2)
        if (omp_get_thread_num() == 0 && strcmp(argv[1], "sleep") == 0) sleep_for_ever();
        sleep_for_ever();
    }
#pragma omp parallel num_threads(2)
    if (omp_get_thread_num() == 1) {
        printf("0 %d\n", getpid());
        fflush(stdout);
        if (strcmp(argv[1], "lock") == 0)
            omp_set_lock(&lock); /* @lock */
        for (;;) work++; /* @work */
    }
    return argc;
}
