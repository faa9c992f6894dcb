/* Two OpenMP threads. With "lock", the second waits for a lock that the first holds; with "work", it computes.
 * Either way the first waits at the end of the region. */
#include <omp.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static volatile long work;

int main(int argc, char **argv) {
    omp_lock_t lock;
    omp_init_lock(&lock);
    omp_set_lock(&lock);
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
