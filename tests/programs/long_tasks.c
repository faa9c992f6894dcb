/* Healthy for two minutes: one of two OpenMP threads runs tasks from inside a barrier, while the other works alone. */
#include <stdio.h>
#include <unistd.h>

int main(void) {
    dprintf(STDOUT_FILENO, "0 %d\n", getpid());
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
