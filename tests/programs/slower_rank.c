/* With the argument "slower", rank 1 has three times the work in each step. The work is sleep. */
#include <mpi.h>
#include <string.h>
#include <unistd.h>

enum { STEPS = 12, STEP_US = 120000 };

__attribute__((noinline)) static int refine(void)
{
    return !usleep(2 * STEP_US); /* @refine */
}

int main(int argc, char **argv)
{
    int rank, refined = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int step = 0; step < STEPS; step++) {
        usleep(STEP_US);
        if (rank == 1 && !strcmp(argv[1], "slower"))
            refined += refine();
        MPI_Allreduce(MPI_IN_PLACE, &refined, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    }
    return MPI_Finalize();
}
