/*
 * Makes OpenMP calls at a chosen pace, and prints how many it made and how many nanoseconds they took.
 *
 * Usage: paced_calls FUNCTION THREADS PHASE...
 * FUNCTION is "region" or "query". A PHASE is MILLISECONDS:WORK, where WORK is the length of the arithmetic that goes
 * with each call, or -1 to sleep. A region does its work inside the call.
 */
#include <omp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static int regions, threads;
static char **phases;
static _Atomic long all_calls, all_ns;

static long now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

static void work(long length)
{
    for (unsigned long value = 1; length > 0; length--) {
        value = value * value + 3;
        __asm__ volatile("" : "+r"(value));
    }
}

static void *run(void *unused)
{
    int (*volatile query)(void) = omp_get_thread_num;
    long calls = 0, inside_ns = 0, milliseconds, length;
    for (char **phase = phases; *phase && sscanf(*phase, "%ld:%ld", &milliseconds, &length) == 2; phase++) {
        if (length < 0) {
            usleep(milliseconds * 1000);
            continue;
        }
        for (long now = now_ns(), end = now + milliseconds * 1000000; now < end; calls++) {
            long before = now;
            if (regions) {
#pragma omp parallel num_threads(threads)
                work(length);
            } else {
                query();
                work(length);
            }
            now = now_ns();
            inside_ns += regions ? now - before : 0;
        }
    }
    all_calls += calls;
    all_ns += inside_ns;
    return unused;
}

int main(int argc, char **argv)
{
    regions = !strcmp(argv[1], "region");
    threads = atoi(argv[2]);
    phases = argv + 3;
    int others = regions ? 0 : threads - 1;
    pthread_t ids[others + 1];
    for (int i = 0; i < others; i++)
        pthread_create(&ids[i], NULL, run, NULL);
    run(NULL);
    for (int i = 0; i < others; i++)
        pthread_join(ids[i], NULL);
    printf("made %ld %ld\n", all_calls, all_ns);
    return 0;
}
