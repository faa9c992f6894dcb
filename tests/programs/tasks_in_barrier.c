/* Healthy for 15 s: both OpenMP threads run tasks from inside a barrier. A task's one call leaves it no frame. */
#include <stdio.h>
#include <unistd.h>

int main(void) {
#pragma omp parallel num_threads(2)
    {
#pragma omp single
        {
            for (int task = 0; task < 100; task++) {
#pragma omp task
                usleep(300000);
            }
            dprintf(STDOUT_FILENO, "0 %d\n", getpid());
        }
        usleep(1000);
    }
}
