/* Healthy for two minutes: one of two OpenMP threads runs tasks from inside a barrier, while the other works alone.
 * It prints its PID, and begins at SIGUSR1. */
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

int main(void) {
    sigset_t cue;
    sigemptyset(&cue);
    sigaddset(&cue, SIGUSR1);
    sigprocmask(SIG_BLOCK, &cue, NULL);
    dprintf(STDOUT_FILENO, "0 %d\n", getpid());
    sigwaitinfo(&cue, NULL);
#pragma omp parallel num_threads(2)
    {
#pragma omp single
        {
            for (int task = 0; task < 20; task++) {
#pragma omp task
                usleep(100000);
            }
            for (int step = 0; step < 1200; step++) usleep(100000);
        }
        usleep(1000);
    }
}
