/* Opens 3 parallel regions of 2 threads, each with a barrier: the first from a constructor, before main. */
#include <stdio.h>

static void region(void)
{
#pragma omp parallel num_threads(2)
	{
#pragma omp barrier
	}
}

__attribute__((constructor)) static void early(void)
{
	region();
}

int main(void)
{
	region();
	region();
	puts("done");
}
