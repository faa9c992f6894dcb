/*
 * Functions that end in each kind of tail call. `nap` sleeps for 2 ms, and each of the others is called 10 times.
 * With an argument, `step` is then called that many times, and `to_step`, which jumps to it, is not.
 */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define FUNCTION __attribute__((noipa))

static volatile int work;

FUNCTION int nap(int result)
{
	usleep(2000);
	return result;
}

FUNCTION static int unprobed(int result)
{
	usleep(2000);
	return result;
}

FUNCTION int step(int n)
{
	for (int i = 0; i < n; i++)
		work++;
	return work;
}

FUNCTION int to_unprobed(int n) { work++; return unprobed(-n); }
FUNCTION int to_probed(int n) { work++; return nap(n); }
FUNCTION int to_tail_caller(int n) { work++; return to_probed(n); }
FUNCTION int to_step(int n) { work++; return step(n); }
FUNCTION double to_traced_library(void) { usleep(2000); return omp_get_wtime(); }
FUNCTION int to_other_library(void) { work++; return usleep(2000); }
FUNCTION int to_lost(void) { work++; return to_other_library(); }

int main(int argc, char **argv)
{
	int sum = 0;

	for (int i = 0; i < 10; i++) {
		sum += to_unprobed(1) + to_probed(2) + to_tail_caller(3) + (to_traced_library() > 0) + unprobed(0);
		to_step(1);
		to_lost();
	}
	for (long i = argc > 1 ? atol(argv[1]) : 0; i > 0; i--)
		step(1);
	printf("%d\n", sum);
	return 0;
}
