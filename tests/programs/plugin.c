/* `run` calls GOMP_barrier and `work` CALLS times each. -DSECOND gives another build, whose code lies elsewhere. */
#ifndef CALLS
#define CALLS 100
#endif

void GOMP_barrier(void);

volatile int sum;

#ifdef SECOND
void padding(void)
{
	__asm__(".rept 40\n add $85, %eax\n .endr");
}
#endif

__attribute__((noipa)) void work(void)
{
	GOMP_barrier();
	sum++;
}

void run(void)
{
	for (volatile int i = 0; i < CALLS; i++) {
#ifdef SECOND
		work(); /* @second */
#else
		work(); /* @first */
#endif
	}
}
