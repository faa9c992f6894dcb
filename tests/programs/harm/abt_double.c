/* A double of Argobots, which Debian does not package: one user-level thread beside the main one. */
#include <ucontext.h>

static ucontext_t contexts[2];
static int current;

int ABT_init(int argc, char **argv)
{
	return 0;
}

int ABT_self_get_last_pool(void **pool)
{
	*pool = contexts;
	return 0;
}

int ABT_thread_create(void *pool, void (*function)(void *), void *argument, void *attributes, void **thread)
{
	static char stack[1 << 20];

	getcontext(&contexts[1]);
	contexts[1].uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
	contexts[1].uc_link = &contexts[0];
	makecontext(&contexts[1], (void (*)(void))function, 1, argument);
	return 0;
}

int ABT_thread_yield(void)
{
	current ^= 1;
	return swapcontext(&contexts[!current], &contexts[current]);
}
