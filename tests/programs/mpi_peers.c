/* On four ranks: sends in communicators that number the ranks in other ways than the world does. */
#include <mpi.h>

#include "ledger.h"

static int rank, bytes;
static char out[4096], in[4096];

/* Each member sends to the next. The first `size` of `members` are the world ranks of the communicator, in order. */
static void go_round(int size, const int *members)
{
	MPI_Comm comm;
	int own = 0;

	while (own < size && members[own] != rank)
		own++;
	CALL(MPI_Comm_split, MPI_COMM_WORLD, own < size, own, &comm);
	bytes = 2 * bytes + 1;
	for (int again = 0; again < 2 && own < size; again++)
		TO(members[(own + 1) % size], bytes, MPI_Sendrecv, out, bytes, MPI_CHAR, (own + 1) % size, 0, in, bytes,
		   MPI_CHAR, MPI_ANY_SOURCE, 0, comm, MPI_STATUS_IGNORE);
	/* So the next one gets the same handle. */
	CALL(MPI_Comm_free, &comm);
}

int main(int argc, char **argv)
{
	CALL(MPI_Init, &argc, &argv);
	CALL(MPI_Comm_rank, MPI_COMM_WORLD, &rank);
	go_round(4, (int[]){0, 1, 2, 3});
	go_round(2, (int[]){2, 3});
	go_round(2, (int[]){1, 3});
	go_round(4, (int[]){3, 2, 1, 0});
	go_round(4, (int[]){2, 0, 3, 1});
	go_round(3, (int[]){0, 1, 3});
	TO(rank, 1000, MPI_Sendrecv, out, 1000, MPI_CHAR, 0, 0, in, 1000, MPI_CHAR, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
	CALL(MPI_Finalize);
}
