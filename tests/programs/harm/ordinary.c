/* Its error handler returns. */
#include "failing_send.h"

static void on_error(MPI_Comm *comm, int *code, ...) {}

static void act(void)
{
	for (int i = 0; i < ROUNDS; i++)
		printf("failed: %d\n", failing_send() != MPI_SUCCESS);
}
