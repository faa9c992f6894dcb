/* Two contexts take turns, each leaving the other inside MPI. */
#include <ucontext.h>

#include "failing_send.h"

static ucontext_t contexts[2];
static int current;

static void on_error(MPI_Comm *comm, int *code, ...)
{
	current ^= 1;
	swapcontext(&contexts[!current], &contexts[current]);
}

static void second(void)
{
	for (int i = 0; i < ROUNDS / 2; i++) {
		failing_send();
		puts("second is back");
	}
}

static void act(void)
{
	static char stack[1 << 20];

	getcontext(&contexts[1]);
	contexts[1].uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
	contexts[1].uc_link = &contexts[0];
	makecontext(&contexts[1], second, 0);
	for (int i = 0; i < ROUNDS / 2; i++) {
		failing_send();
		puts("first is back");
	}
	on_error(NULL, NULL);
}
