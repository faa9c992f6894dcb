/* With NVIDIA's real header. Optimised, its markers are inlined. Unoptimised, they stay functions. */
#include <nvtx3/nvToolsExt.h>

void GOMP_barrier(void);

int main(void)
{
	for (int i = 0; i < 3; i++) {
		nvtxRangePushA("step");
		GOMP_barrier();
		nvtxRangePop();
	}
}
