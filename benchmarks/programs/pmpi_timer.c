/* The classic way to profile MPI: a preloaded library that counts and times each call, and keeps a histogram.
 * Build it with -DFUNCTIONS='WRAP(MPI_Send) WRAP(MPI_Recv) ...'. */
#include <stdio.h>
#include <time.h>

struct row {
	unsigned long total_ns, by_log2_ns[64];
};

static unsigned long calls;

static unsigned long now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000ul + now.tv_nsec;
}

/* The wrapped functions take at most twelve arguments, all integers or pointers, so one signature forwards them all. */
#define PARAMETERS long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k, long l
#define WRAP_RETURNING(type, name) \
	struct row row_##name; \
	type P##name(PARAMETERS); \
	type name(PARAMETERS) \
	{ \
		unsigned long began = now_ns(); \
		type result = P##name(a, b, c, d, e, f, g, h, i, j, k, l); \
		unsigned long ns = now_ns() - began; \
\
		calls++; \
		row_##name.total_ns += ns; \
		row_##name.by_log2_ns[63 - __builtin_clzl(ns | 1)]++; \
		return result; \
	}
#define WRAP(name) WRAP_RETURNING(long, name)
#define WRAP_CLOCK(name) WRAP_RETURNING(double, name)

FUNCTIONS

__attribute__((destructor)) static void report(void)
{
	fprintf(stderr, "pmpi_timer: %lu calls\n", calls);
}
