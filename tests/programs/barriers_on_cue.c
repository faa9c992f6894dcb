/* Each rank says "ready" after MPI_Init, waits until the file argv[1] exists, and then makes 25 barriers. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    /* One write: MPICH leaves stdout unbuffered, and the lines of puts would mix between ranks. */
    dprintf(STDOUT_FILENO, "ready\n");
    while (access(argv[1], F_OK))
        usleep(10000);
    for (int i = 0; i < 25; i++)
        MPI_Barrier(MPI_COMM_WORLD); /* @barrier */
    MPI_Finalize();
    return 0;
}
