/* Each rank calls MPI_Iprobe in vain, CALLS times. Usage: polls CALLS
 * It prints a rank's mean CPU time in that loop, and how long the loop lasted. With no calls it is the smallest MPI job. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static double seconds(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
	long calls = argc == 2 ? atol(argv[1]) : 0;
	int rank, ranks, found;
	double cpu_s, sum_s, began_s;

	MPI_Init(NULL, NULL);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	MPI_Barrier(MPI_COMM_WORLD);
	began_s = seconds(CLOCK_MONOTONIC);
	cpu_s = -seconds(CLOCK_THREAD_CPUTIME_ID);
	while (calls--)
		MPI_Iprobe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
	cpu_s += seconds(CLOCK_THREAD_CPUTIME_ID);
	MPI_Reduce(&cpu_s, &sum_s, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
	if (!rank) {
		printf("Loop time of %f, CPU time of %f\n", seconds(CLOCK_MONOTONIC) - began_s, sum_s / ranks);
		fflush(stdout);
	}
	return MPI_Finalize();
}
