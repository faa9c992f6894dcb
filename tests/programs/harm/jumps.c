/* Its error handler leaves by longjmp. */
#include <setjmp.h>

#include "failing_send.h"

static jmp_buf landing;

static void on_error(MPI_Comm *comm, int *code, ...)
{
	longjmp(landing, 1);
}

static void act(void)
{
	for (volatile int i = 0; i < ROUNDS; i++) {
		if (setjmp(landing))
			puts("landed");
		else
			failing_send();
	}
}
