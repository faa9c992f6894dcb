/* On two ranks: the calls of mpi_bindings.F90. */
#include <mpi.h>

int main(int argc, char **argv)
{
	int rank, found, *bound, out[64] = {0}, in[64], counts[] = {3, 3}, places[] = {0, 3};
	MPI_Datatype vector;
	MPI_Request request;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, &bound, &found);
	for (int i = 0; i < 100; i++)
		MPI_Alltoall(out, 2, MPI_INT, in, 2, MPI_INT, MPI_COMM_SELF);
	MPI_Alltoallv(out, counts, places, MPI_INT, in, counts, places, MPI_INT, MPI_COMM_WORLD);
	MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, in, 5, MPI_INT, MPI_COMM_WORLD);
	MPI_Type_vector(3, 2, 4, MPI_INT, &vector);
	MPI_Type_commit(&vector);
	MPI_Irecv(in, 7, MPI_INT, 1 - rank, 0, MPI_COMM_WORLD, &request);
	MPI_Send(out, 1, vector, 1 - rank, 0, MPI_COMM_WORLD);
	MPI_Wait(&request, MPI_STATUS_IGNORE);
	MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
	MPI_Ssend(out, 1, MPI_INT, 1 - rank, -5, MPI_COMM_WORLD);
	MPI_Wtime();
	MPI_Barrier(MPI_COMM_WORLD);
	MPI_Finalize();
}
