/*
 * Two ranks that talk on a communicator which has them in reverse order. They begin once the file in the first argument
 * exists. Rank 1 is late, in the C library. In the end they deadlock.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define STEPS 20
#define BYTES (8 << 20)

__attribute__((noinline)) static void scrub(char *data)
{
	for (clock_t end = clock() + CLOCKS_PER_SEC / 4; clock() < end;) {
		memset(data, 1, BYTES); /* @scrub */
		asm volatile("" : : "r"(data) : "memory");
	}
}

int main(int argc, char **argv)
{
	int rank, threads = 0;
	double numbers[15] = {0};
	char *data = malloc(BYTES);
	MPI_Comm turned;
	MPI_Datatype triple;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &turned);
	MPI_Type_contiguous(3, MPI_DOUBLE, &triple);
	MPI_Type_commit(&triple);
	printf("%d %d\n", rank, getpid());
	fflush(stdout);
	while (access(argv[1], F_OK))
		usleep(200000);
	for (int step = 0; step < STEPS; step++) {
		if (rank == 1) {
			scrub(data);
			MPI_Send(numbers, 5, triple, 1, 7, turned); /* @send */
		} else {
			MPI_Recv(numbers, 5, triple, 0, 7, turned, MPI_STATUS_IGNORE);
		}
		/* Its last four arguments are on the stack. */
		MPI_Sendrecv(data, 3, MPI_INT, rank, 8, data + 64, 3, MPI_INT, rank, 8, turned, MPI_STATUS_IGNORE);
#pragma omp parallel num_threads(2) reduction(+ : threads)
		threads++;
	}
	/* MPICH turns buffering off, so puts would write the newline apart, and the ranks' lines could mix. */
	fputs(threads == 2 * STEPS ? "hanging\n" : "wrong\n", stdout);
	fflush(stdout);
	if (rank == 1)
		MPI_Probe(rank, 9, turned, MPI_STATUS_IGNORE); /* @probe */
	MPI_Barrier(turned); /* @barrier */
}
