/* Each rank sends 100 doubles to the next 10 times, and then meets the others in one barrier. */
#include <mpi.h>

int main(int argc, char **argv)
{
	double out[100] = {0}, in[100];
	int rank, size;
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	for (int i = 0; i < 10; i++) {
		MPI_Request request;
		MPI_Irecv(in, 100, MPI_DOUBLE, (rank + size - 1) % size, 0, MPI_COMM_WORLD, &request);
		MPI_Send(out, 100, MPI_DOUBLE, (rank + 1) % size, 0, MPI_COMM_WORLD);
		MPI_Wait(&request, MPI_STATUS_IGNORE);
	}
	MPI_Barrier(MPI_COMM_WORLD);
	MPI_Finalize();
}
