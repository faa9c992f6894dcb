/* 5 steps. Each has a nested range, and two ranges that overlap, with a barrier in each. */
#include <stdint.h>

void GOMP_barrier(void);
int roctxRangePushA(const char *name);
int roctxRangePop(void);
uint64_t roctxRangeStartA(const char *name);
void roctxRangeStop(uint64_t id);

int main(void)
{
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
}
