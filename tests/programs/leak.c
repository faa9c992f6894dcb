/* Calls GOMP_barrier 10 times. With an argument it also leaks, for LeakSanitizer to report. */
#include <stdlib.h>

void GOMP_barrier(void);

void *volatile block;

int main(int argc, char **argv)
{
	for (int i = 0; i < 10; i++) {
		GOMP_barrier();
		block = argc > 1 ? malloc(100) : NULL;
	}
}
