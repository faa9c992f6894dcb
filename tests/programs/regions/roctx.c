/*
 * 5 steps. Each has a nested range, and two ranges that overlap, with a barrier in each.
 * With an argument, it waits for a line before and after, and another thread stops one more range.
 */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>

void GOMP_barrier(void);
int roctxRangePushA(const char *name);
int roctxRangePop(void);
uint64_t roctxRangeStartA(const char *name);
void roctxRangeStop(uint64_t id);

static void await_line(void)
{
	puts("waiting");
	fflush(stdout);
	getchar();
}

static void *stop(void *id)
{
	roctxRangeStop((uint64_t)id);
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_t thread;

	if (argc > 1)
		await_line();
	for (int i = 0; i < 5; i++) {
		roctxRangePushA("step");
		roctxRangePushA("solve");
		GOMP_barrier();
		roctxRangePop();
		uint64_t copy = roctxRangeStartA("copy");
		GOMP_barrier();
		uint64_t pack = roctxRangeStartA("pack");
		GOMP_barrier();
		roctxRangeStop(copy);
		roctxRangeStop(pack);
		roctxRangePop();
	}
	if (argc > 1) {
		pthread_create(&thread, NULL, stop, (void *)roctxRangeStartA("handed over"));
		pthread_join(thread, NULL);
		await_line();
	}
}
