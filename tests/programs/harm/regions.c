/* 10 regions of two threads and 10 of one, with a barrier, a dynamic loop and a critical section in each. */
#include <stdio.h>
#include <unistd.h>

int main(void)
{
	int sum = 0;

	for (int i = 0; i < 20; i++) {
#pragma omp parallel num_threads(1 + i % 2)
		{
			usleep(2000);
#pragma omp for schedule(dynamic)
			for (int j = 0; j < 4; j++) {
#pragma omp critical
				sum += j;
			}
			usleep(1);
#pragma omp barrier
		}
	}
	printf("%d\n", sum);
	return 0;
}
