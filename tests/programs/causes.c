/*
 * causes CAUSE STEPS: every rank computes in `relax`, and then all reduce. Rank 1 also has the planted cause.
 * Work is counted in CPU time, so a rank that gets less of a CPU takes longer. A test gives that from outside.
 * Iterations would not do: the CPUs of a virtual machine can differ in speed by a factor of two.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define APART __attribute__((noinline, noclone))
#define BYTES (8 << 20)
#define SPIN(ms) \
	for (double end = cpu_ms() + (ms); cpu_ms() < end;) \
		for (int i = 0; i < 100000; i++) { sink = sink * 1.0000001 + 1; }

static volatile double sink;
static volatile size_t bytes = BYTES;
static char from[BYTES], to[BYTES];

static double cpu_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static double wall_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

APART void relax(int ms)
{
	SPIN(ms) /* @relax */
}

APART void build_lists(int ms)
{
	SPIN(ms) /* @build_lists */
}

APART void pack_halo(int ms)
{
	for (double end = cpu_ms() + ms; cpu_ms() < end;)
		memcpy(to, from, bytes); /* @pack_halo */
	sink = to[0];
}

APART void resize(int ms)
{
	for (double end = cpu_ms() + ms; cpu_ms() < end;) {
		volatile char *grid = mmap(NULL, 1 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

		for (int at = 0; at < 1 << 20; at += 4096) { grid[at] = 1; } /* @resize */
		munmap((void *)grid, 1 << 20);
	}
}

APART void draw_seeds(int ms)
{
	int source = open("/dev/urandom", O_RDONLY);

	for (double end = cpu_ms() + ms; cpu_ms() < end;)
		sink = read(source, to, 1 << 16); /* @draw_seeds */
	close(source);
}

APART void dump(int ms)
{
	int file = open("dump", O_WRONLY | O_CREAT | O_DSYNC, 0600);

	for (double end = wall_ms() + ms; wall_ms() < end;)
		sink = pwrite(file, from, 1 << 16, 0); /* @dump */
	close(file);
}

APART void next_batch(int ms)
{
	sink = usleep(ms * 1000); /* @next_batch */
}

/* A wrapper, so the call's site says little without its caller. */
APART void sum_over_ranks(void)
{
	int one = 1;

	sink = MPI_Allreduce(MPI_IN_PLACE, &one, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD); /* @sum */
}

APART void converge(void)
{
	sum_over_ranks(); /* @converge */
	sink = 0;
}

int main(int argc, char **argv)
{
	int rank;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Barrier(MPI_COMM_WORLD);
	if (rank == 1) {
		printf("late %d\n", getpid());
		fflush(stdout);
	}

	for (int step = 0; step < atoi(argv[2]); step++) {
		const char *cause = rank == 1 ? argv[1] : "";

		relax(10);
		if (strstr(cause, "compute"))
			build_lists(20);
		if (strstr(cause, "copy"))
			pack_halo(20);
		if (strstr(cause, "faults"))
			resize(20);
		if (strstr(cause, "calls"))
			draw_seeds(20);
		if (strstr(cause, "io"))
			dump(20);
		if (strstr(cause, "sleep"))
			next_batch(20);
		converge();
	}
	MPI_Finalize();
}
