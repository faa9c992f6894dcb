/* A double of mpiP: it prints who called each MPI_Barrier, and has traffic of its own in MPI_Finalize. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <execinfo.h>
#include <mpi.h>
#include <stdio.h>

int MPI_Barrier(MPI_Comm comm)
{
	void *frames[2] = {0};
	Dl_info caller;

#ifdef NO_UNWINDER
	frames[1] = __builtin_return_address(0);
#else
	backtrace(frames, 2);
#endif
	if (dladdr(frames[1], &caller))
		printf("called from %#tx\n", (char *)frames[1] - (char *)caller.dli_fbase);
	else
		puts("called from nowhere");
	return PMPI_Barrier(comm);
}

int MPI_Finalize(void)
{
	for (int i = 0; i < 3; i++)
		PMPI_Barrier(MPI_COMM_WORLD);
	return PMPI_Finalize();
}
