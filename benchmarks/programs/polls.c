/* Each rank calls MPI_Iprobe in vain, CALLS times. Usage: polls CALLS
 * It prints how long the loop lasted, and a rank's mean CPU time in it: at the usual pace, and as it was.
 * With no calls it is the smallest MPI job. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define SLICE_CALLS 5000
#define NEIGHBOURS 11

static double seconds(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

static int by_size(const void *one, const void *other)
{
	return (*(double *)one > *(double *)other) - (*(double *)one < *(double *)other);
}

/* The sum of the slices, if each had taken the median of its group. Probes are on in very few slices of any group. */
static double at_usual_pace(double *slices_s, long count)
{
	double sum_s = 0;

	for (long first = 0; first < count; first += NEIGHBOURS) {
		long group = count - first < NEIGHBOURS ? count - first : NEIGHBOURS;

		qsort(slices_s + first, group, sizeof(double), by_size);
		sum_s += group * slices_s[first + group / 2];
	}
	return sum_s;
}

int main(int argc, char **argv)
{
	long count = argc == 2 ? atol(argv[1]) / SLICE_CALLS : 0;
	int rank, ranks, found;
	double *slices_s = calloc(count + 1, sizeof(double)), cpu_s[2] = {0}, sums_s[2], began_s, last_s;

	MPI_Init(NULL, NULL);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	MPI_Barrier(MPI_COMM_WORLD);
	began_s = seconds(CLOCK_MONOTONIC);
	last_s = seconds(CLOCK_THREAD_CPUTIME_ID);
	for (long slice = 0; slice < count; slice++) {
		for (int call = 0; call < SLICE_CALLS; call++)
			MPI_Iprobe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
		cpu_s[1] += slices_s[slice] = seconds(CLOCK_THREAD_CPUTIME_ID) - last_s;
		last_s += slices_s[slice];
	}
	cpu_s[0] = at_usual_pace(slices_s, count);
	MPI_Reduce(cpu_s, sums_s, 2, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
	if (!rank) {
		printf("Loop time of %f, usual %f, CPU time of %f\n", seconds(CLOCK_MONOTONIC) - began_s, sums_s[0] / ranks,
		       sums_s[1] / ranks);
		fflush(stdout);
	}
	return MPI_Finalize();
}
