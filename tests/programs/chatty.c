/* Each of argv[1] steps sends one message to the rank itself, and calls argv[2], MPI_Wtime or MPI_Iprobe, 30 times. */
#include <mpi.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv)
{
    int polls = !strcmp(argv[2], "MPI_Iprobe"), out = 1, in, found;
    MPI_Request request;

    MPI_Init(&argc, &argv);
    for (int step = atoi(argv[1]); step; step--) {
        MPI_Irecv(&in, 1, MPI_INT, 0, 0, MPI_COMM_SELF, &request);
        MPI_Send(&out, 1, MPI_INT, 0, 0, MPI_COMM_SELF);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        for (int i = 0; i < 30; i++)
            if (polls)
                MPI_Iprobe(0, 1, MPI_COMM_SELF, &found, MPI_STATUS_IGNORE);
            else
                MPI_Wtime();
    }
    return MPI_Finalize();
}
