/*
 * With more ranks than cores, ranks that spin in a wait would slow those that work. So a function that the library
 * calls while it waits is replaced with one that naps. Every call below is a tail call, so that a waiting rank's stack
 * has no frame of the program inside the library.
 */
#include <dlfcn.h>

#ifdef MPICH
/* MPICH never yields, but on UCX it calls this again and again. 0 means that nothing has happened. */
int ucp_worker_progress(void *worker)
{
	static int (*real)(void *);
	static unsigned calls;

	if (!real)
		real = dlsym(RTLD_NEXT, "ucp_worker_progress");
	return yield_us && ++calls % 32 == 0 ? usleep(yield_us) : real(worker);
}
#else
/* Open MPI calls this whenever a wait finds nothing to do. A real yield keeps the core busy. */
int sched_yield(void)
{
	static int (*real)(void);

	if (!real)
		real = dlsym(RTLD_NEXT, "sched_yield");
	return yield_us ? usleep(yield_us) : real();
}
#endif
