/* Every OpenSHMEM job of the generator. jobs.py says what the arguments mean. */
#include "plant.h"
#include <shmem.h>
#include "naps.h"

/* In the symmetric heap, where a put needs no help from its target. */
static struct {
	long from_left, from_right, never, value, total[2];
	long scratch[2][SHMEM_REDUCE_MIN_WRKDATA_SIZE], sync[2][SHMEM_REDUCE_SYNC_SIZE];
} *heap;
static int me, size;

APART static void await_step(long *flag, long step)
{
	if (!is("pattern", "polling"))
		shmem_long_wait_until(flag, SHMEM_CMP_GT, step);
	else
		for (long nap_us = number("nap_us"); !shmem_long_test(flag, SHMEM_CMP_GT, step);)
			if (nap_us)
				usleep(nap_us);
	sink = 0;
}

static void tell(long *flag, long step, int pe)
{
	shmem_long_p(flag, step + 1, (pe + size) % size);
	shmem_quiet();
}

static void one_step(long step)
{
	if (is("pattern", "pipeline")) {
		if (me > 0) {
			await_step(&heap->from_left, step);
			tell(&heap->from_right, step, me - 1);
		}
		work(me, step, 100);
		if (me < size - 1) {
			tell(&heap->from_left, step, me + 1);
			await_step(&heap->from_right, step);
		}
		return;
	}
	work(me, step, 100);
	if (is("calls", "barrier")) {
		shmem_barrier_all();
	} else if (is("calls", "reduce")) {
		int set = step % 2; /* A PE may begin the next reduction before another has left this one. */

		shmem_long_sum_to_all(heap->total + set, &heap->value, 1, 0, 0, size, heap->scratch[set], heap->sync[set]);
	} else {
		tell(&heap->from_left, step, me + 1);
		tell(&heap->from_right, step, me - 1);
		await_step(&heap->from_left, step);
		await_step(&heap->from_right, step);
	}
}

static void hang(void)
{
	board->rank[me].hung = 1;
	if (!is_planted(me))
		shmem_barrier_all();
	else if (is("fault", "asleep"))
		await_input();
	else
		await_step(&heap->never, 0);
	board->rank[me].hung = -1;
}

int main(int argc, char **argv)
{
	read_arguments(argv);
	work_outside("before-init");
	shmem_init();
	me = shmem_my_pe(), size = shmem_n_pes();
	heap = shmem_calloc(1, sizeof *heap);
	for (int i = 0; i < SHMEM_REDUCE_SYNC_SIZE; i++)
		heap->sync[0][i] = heap->sync[1][i] = SHMEM_SYNC_VALUE;
	shmem_barrier_all();
	arrive(me);

	for (long step = 0; has_step(me, step); step++)
		one_step(step);

	if (number("hangs"))
		hang();
	work_on(me);
	shmem_finalize();
	work_outside("after-finalize");
}
