/*
 * A compute-bound MPI job that measures what is taken from it. Each rank reads the clock in a loop, so a gap between two
 * readings is an interrupt or a preemption. All ranks then reduce, so a step loses the longest of their losses.
 * It answers each line of input, a number of seconds, with the share of the next such stretch that was lost.
 */
#include <mpi.h>
#include <stdio.h>
#include <time.h>

#define STEP_S 0.02
#define GAP_S 1e-6

static double now_s(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

static double step(void)
{
	double lost_s = 0, worked_s = 0;

	for (double last_s = now_s(); worked_s < STEP_S;) {
		double gap_s = now_s() - last_s;

		*(gap_s > GAP_S ? &lost_s : &worked_s) += gap_s;
		last_s += gap_s;
	}
	MPI_Allreduce(MPI_IN_PLACE, &lost_s, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
	return lost_s;
}

int main(void)
{
	int rank;

	MPI_Init(NULL, NULL);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	setlinebuf(stdout);
	if (!rank)
		puts("ready");
	for (;;) {
		double seconds = 0, lost_s = 0;

		if (!rank && scanf("%lf", &seconds) != 1)
			seconds = 0;
		MPI_Bcast(&seconds, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
		if (!seconds)
			return MPI_Finalize();
		for (int i = 0; i < seconds / STEP_S; i++)
			lost_s += step();
		if (!rank)
			printf("%g\n", lost_s / seconds);
	}
}
