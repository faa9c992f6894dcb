/* On two ranks: one message of more than 2 GiB, and a count times a size that passes 32 bits. */
#include <mpi.h>

#include "ledger.h"

#define MIB (1LL << 20)

int main(int argc, char **argv)
{
	static char buffer[MIB];
	MPI_Datatype block, again;
	int rank;

	CALL(MPI_Init, &argc, &argv);
	CALL(MPI_Comm_rank, MPI_COMM_WORLD, &rank);
	/* With no extent, every element is the same memory. */
	CALL(MPI_Type_contiguous, MIB, MPI_CHAR, &block);
	CALL(MPI_Type_create_resized, block, 0, 0, &again);
	CALL(MPI_Type_commit, &again);
	if (rank == 0) {
		TO(1, 2049 * MIB, MPI_Send, buffer, 2049, again, 1, 0, MPI_COMM_WORLD);
		TO(1, 8, MPI_Send, buffer, 1, MPI_DOUBLE, 1, 0, MPI_COMM_WORLD);
	} else {
		MOVE(2049 * MIB, MPI_Recv, buffer, 2049, again, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		MOVE(5000 * MIB, MPI_Recv, buffer, 625 * MIB, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	}
	CALL(MPI_Finalize);
}
