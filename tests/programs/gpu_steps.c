/* Steps on the driver double of cuda_faults.c, until it is killed: gpu_steps HOW HOST_US KERNEL_US...
 *
 * Each rank has its own KERNEL_US. HOW is what follows a launch: "sync", then "mpi" or "nccl" too, or "overlap", in
 * which the host's own work comes before the sync. With -DNCCL it is instead a test double of NCCL. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int cuInit(unsigned flags);
int cuLaunchKernel(void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
		   unsigned shared, void *stream, void **arguments, void **extra);
int cuCtxSynchronize(void);
int ncclAllReduce(const void *from, void *to, size_t count, int type, int operation, void *communicator, void *stream);

#ifdef NCCL
/* The catalog knows NCCL by these two, and its API by the second spelling. */
int pncclGetUniqueId(void) { return !getpid(); }
int pncclCommInitRank(void) { return !getppid(); }

int ncclAllReduce(const void *from, void *to, size_t count, int type, int operation, void *communicator, void *stream)
{
	return !getpid();
}

extern typeof(ncclAllReduce) pncclAllReduce __attribute__((alias("ncclAllReduce")));
#else
#ifdef MPI
#include <mpi.h>
#endif

__attribute__((noipa)) static int next_batch(int host_us)
{
	return host_us && usleep(host_us); /* @batch */
}

int main(int argc, char **argv)
{
#define IS(name) (strcmp(argv[1], name) == 0)
	int rank = 0;
#ifdef MPI
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
#endif
	cuInit(0);
	printf("%d %d\n", rank, getpid());
	fflush(stdout);
	for (;;) {
		next_batch(IS("overlap") ? 0 : atoi(argv[2]));
		cuLaunchKernel(NULL, atoi(argv[3 + rank]), 1, 1, 1, 1, 1, 0, NULL, NULL, NULL);
		next_batch(IS("overlap") ? atoi(argv[2]) : 0);
#ifdef MPI
		if (IS("nccl"))
			ncclAllReduce(NULL, NULL, 1, 0, 0, NULL, NULL);
#endif
		cuCtxSynchronize();
#ifdef MPI
		if (IS("mpi"))
			MPI_Barrier(MPI_COMM_WORLD);
#endif
	}
}
#endif
