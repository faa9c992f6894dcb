/* Two of Argobots' threads yield to each other inside MPI. It links with the real library or with abt_double.c. */
#include "failing_send.h"

int ABT_init(int argc, char **argv);
int ABT_self_get_last_pool(void **pool);
int ABT_thread_create(void *pool, void (*function)(void *), void *argument, void *attributes, void **thread);
int ABT_thread_yield(void);

static int finished;

static void on_error(MPI_Comm *comm, int *code, ...)
{
	ABT_thread_yield();
}

static void second(void *unused)
{
	for (int i = 0; i < ROUNDS / 2; i++) {
		failing_send();
		puts("second is back");
	}
	finished = 1;
}

static void act(void)
{
	void *pool;

	ABT_init(0, NULL);
	ABT_self_get_last_pool(&pool);
	ABT_thread_create(pool, second, NULL, NULL, NULL);
	for (int i = 0; i < ROUNDS / 2; i++) {
		failing_send();
		puts("first is back");
	}
	while (!finished)
		ABT_thread_yield();
}
