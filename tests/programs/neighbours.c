/* Three ranks with known traffic. Rank r sends 10 times (r + 1) * 1000 bytes to the next, through a communicator
 * that numbers them backwards, and 3 times 8 bytes to the one before. A comment that starts with @ marks a line. */
#include <mpi.h>

static char out[3000], in[3000];

__attribute__((noinline)) void pass_on(int rank, MPI_Comm backwards) {
    MPI_Request request;
    MPI_Isend(out, (rank + 1) * 1000, MPI_CHAR, 2 - (rank + 1) % 3, 1, backwards, &request); /* @on */
    MPI_Recv(in, sizeof in, MPI_CHAR, MPI_ANY_SOURCE, 1, backwards, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

__attribute__((noinline)) void pass_back(int rank) {
    MPI_Request request;
    MPI_Isend(out, 1, MPI_DOUBLE, (rank + 2) % 3, 2, MPI_COMM_WORLD, &request); /* @back */
    MPI_Recv(in, 1, MPI_DOUBLE, (rank + 1) % 3, 2, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv) {
    int rank;
    MPI_Comm backwards;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &backwards);
    for (int step = 0; step < 10; step++) pass_on(rank, backwards);
    for (int step = 0; step < 3; step++) pass_back(rank);
    MPI_Finalize();
    return 0;
}
