/* Times calls into one library on request: "NAME COUNT" is answered with the nanoseconds that one call took.
 * Usage: caller PROCESSES. All but the first only sleep. Build it with -DLIB_mpi, -DLIB_cuda or -DLIB_omp. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define ON(name, ...) \
	if (!strcmp(asked, name)) \
		for (long i = 0; i < count; i++) { \
			__VA_ARGS__; \
		}

#if defined(LIB_mpi)
#include <mpi.h>

static void begin(void)
{
	MPI_Init(NULL, NULL);
}

static void call(const char *asked, long count)
{
	static double in[8], out[8];
	int rank;

	ON("MPI_Comm_rank", MPI_Comm_rank(MPI_COMM_WORLD, &rank))
	ON("MPI_Allreduce", MPI_Allreduce(out, in, 8, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD))
	/* Open MPI buffers so short a message to oneself. */
	ON("MPI_Send+MPI_Recv", MPI_Send(out, 8, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD),
	   MPI_Recv(in, 8, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE))
}
#else
int cuCtxSynchronize(void);
void GOMP_barrier(void);

static void begin(void)
{
}

static void call(const char *asked, long count)
{
#if defined(LIB_cuda)
	ON("cuCtxSynchronize", cuCtxSynchronize())
#else
	ON("GOMP_barrier", GOMP_barrier())
#endif
}
#endif

static double now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(int argc, char **argv)
{
	int parent_lives[2];
	char asked[64];
	long count;

	begin();
	if (argc != 2 || pipe(parent_lives))
		return 2;
	for (int i = 1; i < atoi(argv[1]); i++) {
		pid_t child = fork();

		if (child < 0)
			return 1;
		if (!child) {
			close(parent_lives[1]);
			_exit(read(parent_lives[0], asked, 1));
		}
	}
	setlinebuf(stdout);
	puts("ready");
	while (scanf("%63s %ld", asked, &count) == 2) {
		double began = now_ns();

		call(asked, count);
		printf("%f\n", (now_ns() - began) / count);
	}
	_exit(0);
}
