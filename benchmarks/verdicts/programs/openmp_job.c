/* Every OpenMP job of the generator. Each thread is a rank on the board. jobs.py says what the arguments mean. */
#include "plant.h"
#include <omp.h>

static int size;

static void thread_step(long step, int64_t serial_ns)
{
	int me = omp_get_thread_num();
	int64_t began = now(WALL), waited_ns = 0;

	if (is("fault", "locks")) {
		ordinary_work(me, step, 100);
		int64_t asked = now(WALL);
#pragma omp critical
		{
			waited_ns = now(WALL) - asked;
			next_batch(extra_us / (size - 1));
		}
		note_step(me, began, waited_ns);
	} else if (is("fault", "serial")) {
		ordinary_work(me, step, 100);
		note_step(me, began - serial_ns, serial_ns);
	} else {
		work(me, step, 100);
	}
}

static void regions(void)
{
	for (long step = 0; has_step(0, step); step++) {
		int64_t serial_ns = is("fault", "serial") ? plant(0) : 0;
#pragma omp parallel num_threads(size)
		thread_step(step, serial_ns);
	}
}

static void barriers(void)
{
#pragma omp parallel num_threads(size)
	for (long step = 0; has_step(omp_get_thread_num(), step); step++) {
		thread_step(step, 0);
#pragma omp barrier
	}
}

/* Iterations differ in length, and the schedule evens that out. */
static void dynamic_loops(void)
{
	for (long step = 0; has_step(0, step); step += 10) {
#pragma omp parallel for schedule(dynamic) num_threads(size)
		for (int i = 0; i < 20 * size; i++)
			ordinary_work(i % size, step, 50 + scatter(step, i) / 4);
		for (int i = 0; i < 10; i++)
			note_step(0, now(WALL), 0);
	}
}

/* One thread makes the tasks, and the others run them from inside the barrier that ends the `single`. */
static void tasks(void)
{
#pragma omp parallel num_threads(size)
#pragma omp single
	for (long step = 0; has_step(0, step); step++) {
		for (int i = 0; i < size; i++) {
#pragma omp task
			ordinary_work(i, step, 100);
		}
#pragma omp taskwait
		note_step(0, now(WALL), 0);
	}
}

/* Each planted thread holds its own lock and asks for another's, or sleeps. The rest wait at the region's end. */
static void hang(void)
{
	omp_lock_t locks[size];

	for (int i = 0; i < size; i++)
		omp_init_lock(locks + i);
#pragma omp parallel num_threads(size)
	{
		int me = omp_get_thread_num(), next = (me + 1) % size;

		while (!is_planted(next))
			next = (next + 1) % size;
		omp_set_lock(locks + me);
#pragma omp barrier
		board->rank[me].hung = 1;
		if (is_planted(me) && is("fault", "asleep"))
			await_input();
		if (is_planted(me))
			omp_set_lock(locks + next);
	}
	board->rank[0].hung = -1;
}

int main(int argc, char **argv)
{
	read_arguments(argv);
	size = number("ranks");
	for (int thread = 0; thread < size; thread++)
		arrive(thread);

	if (is("pattern", "regions"))
		regions();
	else if (is("pattern", "barriers"))
		barriers();
	else if (is("pattern", "dynamic"))
		dynamic_loops();
	else
		tasks();
	if (number("hangs"))
		hang();
}
