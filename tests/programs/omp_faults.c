/* An OpenMP program with the fault that its argument names, or its healthy twin. Work is sleep. */
#define _GNU_SOURCE
#include <omp.h>
#include <sched.h>
#include <string.h>
#include <unistd.h>

enum { STEPS = 8, STEP_US = 120000 };

static void keep_one_cpu(void)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
}

int main(int argc, char **argv)
{
    const char *fault = argv[argc - 1];
    int uneven = !strcmp(fault, "imbalance"), locked = !strcmp(fault, "locks"), turns = !strcmp(fault, "barriers");
    int serial = !strcmp(fault, "serial");
    if (!strcmp(fault, "oversubscribed"))
        keep_one_cpu();
    for (int step = 0; step < STEPS; step++) {
        if (serial)
            usleep(STEP_US);
#pragma omp parallel num_threads(locked ? 4 : 2) /* @region */
        {
            int thread = omp_get_thread_num();
            if (locked) {
#pragma omp critical
                usleep(STEP_US / 4);
            } else if (turns) {
                /* Over all steps the threads work equally long, but never at the same time. */
                usleep(thread == step % 2 ? STEP_US : 0);
            } else {
                usleep(serial || (uneven && thread) ? STEP_US / 10 : STEP_US);
            }
#pragma omp barrier
            usleep(1);
        }
    }
    return 0;
}
