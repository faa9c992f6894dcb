/* A library of no interest. With -DRUNTIME it has a double of GOMP_barrier, and `run` calls that 100 times. */
volatile int sum;

#ifdef RUNTIME
__attribute__((noipa)) void GOMP_barrier(void)
{
	sum++;
}

void run(void)
{
	for (volatile int i = 0; i < 100; i++)
		GOMP_barrier();
}
#endif
