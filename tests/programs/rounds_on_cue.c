/* An MPI job that prints "ready", waits for a file named "go" in the folder argv[1], and then makes argv[2] reductions.
 * Rank 1 sleeps argv[3] microseconds before each. Then it prints "done", and ends when a file named "stop" appears. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void say_and_await(int rank, const char *word, const char *file)
{
    if (rank == 0)
        puts(word), fflush(stdout);
    while (access(file, F_OK))
        usleep(10000);
}

int main(int argc, char **argv)
{
    int rank, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (chdir(argv[1]))
        return 1;
    alarm(300); /* Ends the job if the test does not. */
    say_and_await(rank, "ready", "go");
    for (int left = atoi(argv[2]); left > 0; left--) {
        usleep(rank == 1 ? atoi(argv[3]) : 0);
        MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    }
    say_and_await(rank, "done", "stop");
    MPI_Finalize();
}
