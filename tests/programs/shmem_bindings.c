/* On two PEs: the calls of shmem_bindings.f90, by the names that C has for them. */
#include <shmem.h>

static long target[64], source[64], sync[SHMEM_BCAST_SYNC_SIZE];

int main(void)
{
	for (int i = 0; i < SHMEM_BCAST_SYNC_SIZE; i++)
		sync[i] = SHMEM_SYNC_VALUE;
	shmem_init();
	int other = 1 - shmem_my_pe();

	shmem_barrier_all();
	for (int i = 0; i < 10; i++)
		shmem_putmem(target, source, 100, other);
	shmem_put64(target, source, 7, other);
	shmem_iput32(target, source, 2, 3, 5, other);
	shmem_quiet();
	shmem_getmem(target, source, 33, other);
	shmem_double_get((double *)target, (double *)source, 4, other);
	shmem_barrier_all();
	shmem_broadcast64(target, source, 6, 0, 0, 0, 2, sync);
	shmem_finalize();
}
