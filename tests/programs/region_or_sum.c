/* An OpenMP region or, with -DSUM, 2,000 additions that lie where its code did. Either prints a number. */
#include <stdio.h>

int main(void)
{
	long sum = 0;

#ifdef SUM
	__asm__(".rept 2000\n add $85, %0\n .endr" : "+r"(sum));
#else
#pragma omp parallel num_threads(2) reduction(+ : sum)
	sum += printf("%s", "") + 1;
#endif
	printf("%ld\n", sum);
}
