/* On two PEs: each way in which an OpenSHMEM call states its payload and its peer. */
#include <shmem.h>

#include "ledger.h"

static long syncs[4][SHMEM_SYNC_SIZE];
static double work[SHMEM_REDUCE_MIN_WRKDATA_SIZE + 8], local[128];

int main(void)
{
	for (int i = 0; i < 4 * SHMEM_SYNC_SIZE; i++)
		syncs[i / SHMEM_SYNC_SIZE][i % SHMEM_SYNC_SIZE] = SHMEM_SYNC_VALUE;
	CALL(shmem_init);
	int other = 1 - CALL(shmem_my_pe);
	void *far = CALL(shmem_malloc, 1024), *near = CALL(shmem_malloc, 1024), *from = local;

	TO(other, 100, shmem_putmem, far, from, 100, other);
	TO(other, 0, shmem_putmem, far, from, 0, other);
	TO(other, 50, shmem_putmem_nbi, far, from, 50, other);
	TO(other, 3, shmem_char_put, far, from, 3, other);
	TO(other, 10, shmem_short_put, far, from, 5, other);
	TO(other, 56, shmem_double_put, far, from, 7, other);
	TO(other, 32, shmem_longdouble_put, far, from, 2, other);
	TO(other, 9, shmem_put8, far, from, 9, other);
	TO(other, 48, shmem_put128, far, from, 3, other);
	TO(other, 20, shmem_int_iput, far, from, 2, 3, 5, other);
	TO(other, 4, shmem_int_p, far, 77, other);
	TO(other, 8, shmem_double_p, far, 77.0, other);
	TO(other, 16, shmem_longdouble_p, far, 77.0, other);
	TO(other, 44, shmem_ctx_int_put, SHMEM_CTX_DEFAULT, far, from, 11, other);
	TO(other, 4, shmem_ctx_float_p, SHMEM_CTX_DEFAULT, far, 77.0, other);
	TO(other, 24, shmem_ctx_long_iput, SHMEM_CTX_DEFAULT, far, from, 2, 2, 3, other);
	CALL(shmem_quiet);

	FROM(other, 33, shmem_getmem, local, far, 33, other);
	FROM(other, 48, shmem_long_get, from, far, 6, other);
	FROM(other, 16, shmem_iget32, local, far, 2, 3, 4, other);
	FROM(other, 8, shmem_long_g, far, other);

	TO(other, 4, shmem_int_atomic_add, far, 77, other);
	TO(other, 8, shmem_long_atomic_fetch_add, far, 77, other);
	TO(other, 8, shmem_long_atomic_inc, far, other);
	TO(other, 4, shmem_int_atomic_fetch_inc, far, other);
	TO(other, 4, shmem_int_atomic_fetch, far, other);
	TO(other, 8, shmem_long_atomic_compare_swap, far, 77, 78, other);
	TO(other, 8, shmem_double_atomic_swap, far, 77.0, other);
	TO(other, 8, shmem_ulong_atomic_fetch_or, far, 77, other);
	TO(other, 4, shmem_int_fadd, far, 77, other);
	TO(other, 8, shmem_ctx_long_atomic_set, SHMEM_CTX_DEFAULT, far, 77, other);
	CALL(shmem_barrier_all);

	MOVE(48, shmem_broadcast64, far, near, 6, 0, 0, 0, 2, syncs[0]);
	MOVE(20, shmem_fcollect32, far, near, 5, 0, 0, 2, syncs[1]);
	MOVE(24, shmem_alltoall64, far, near, 3, 0, 0, 2, syncs[2]);
	MOVE(32, shmem_double_sum_to_all, far, near, 4, 0, 0, 2, work, syncs[3]);
	CALL(shmem_finalize);
}
