/* Calls GOMP_barrier as often as each line of its input says. clang unrolls the loop. */
#include <stdio.h>

void GOMP_barrier(void);

int main(void)
{
	for (int count; scanf("%d", &count) == 1;) {
#pragma clang loop unroll_count(4)
		for (int i = 0; i < count; i++)
			GOMP_barrier(); /* @barrier */
	}
}
