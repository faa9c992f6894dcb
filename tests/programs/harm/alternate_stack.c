/*
 * A signal handler runs on an alternate stack that lies above the parallel region which it interrupts.
 * With -DCALLS_OPENMP the handler makes a traced call there.
 */
#include <omp.h>
#include <signal.h>
#include <stdio.h>

static volatile int handled;

static void on_signal(int number)
{
#ifdef CALLS_OPENMP
	handled += omp_get_wtime() > 0;
#else
	handled++;
#endif
}

int main(void)
{
	char stack[1 << 16];

	sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
	sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_ONSTACK}, NULL);
	for (int i = 0; i < 10; i++) {
#pragma omp parallel num_threads(1)
		raise(SIGUSR1);
	}
	printf("%d handled\n", handled);
	return 0;
}
