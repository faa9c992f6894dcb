/* Its error handler throws by way of thrower.cc, so neither file shows the risk. */
#include "failing_send.h"

void throw_it(void);
void catching(void (*work)(void));

static void on_error(MPI_Comm *comm, int *code, ...)
{
	throw_it();
}

static void work(void)
{
	failing_send();
	puts("not reached");
}

static void act(void)
{
	for (int i = 0; i < ROUNDS; i++)
		catching(work);
}
