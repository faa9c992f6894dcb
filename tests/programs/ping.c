/* Rank 0 sends 100 messages of 800 bytes to rank 1. Then both make a call that fails, and meet. */
#include <mpi.h>
#include <stddef.h>

int main(void)
{
	double data[100] = {0};
	int rank;

	MPI_Init(NULL, NULL);
	MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	for (int i = 0; i < 100; i++) {
		if (rank)
			MPI_Recv(data, 100, MPI_DOUBLE, 0, 7, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		else
			MPI_Send(data, 100, MPI_DOUBLE, 1, 7, MPI_COMM_WORLD);
	}
	MPI_Bcast(data, 1, MPI_DOUBLE, 99, MPI_COMM_WORLD);
	MPI_Barrier(MPI_COMM_WORLD);
	return MPI_Finalize();
}
