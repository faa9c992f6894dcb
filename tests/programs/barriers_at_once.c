/* 25 barriers on each rank, straight after MPI_Init. With an argument, that rank fails instead, and the others wait. */
#include <mpi.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
	int rank;
	MPI_Init(&argc, &argv);
	PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
	if (argc > 1 && rank == atoi(argv[1]))
		return 7;
	for (int i = 0; i < 25; i++)
		MPI_Barrier(MPI_COMM_WORLD);
	MPI_Finalize();
}
