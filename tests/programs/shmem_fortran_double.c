/*
 * A test double for OpenSHMEM's Fortran bindings, which no packaged build has, over the real library. Like Open MPI's,
 * each spelling is a function of its own. Some go on to the C function, and some to another or to none that is traced.
 */
#include <shmem.h>

#define BIND(result, name, parameters, ...) \
	result name##_ parameters { __VA_ARGS__; } \
	result name##__ parameters { __VA_ARGS__; }

BIND(void, shmem_init, (void), shmem_init())
BIND(void, shmem_finalize, (void), shmem_finalize())
BIND(int, shmem_my_pe, (void), return shmem_my_pe())
BIND(void, shmem_barrier_all, (void), shmem_barrier_all())
BIND(void, shmem_quiet, (void), shmem_quiet())
BIND(void, shmem_putmem, (void *to, void *from, int *n, int *pe), shmem_putmem(to, from, *n, *pe))
BIND(void, shmem_put64, (void *to, void *from, int *n, int *pe), shmem_putmem(to, from, *n * 8, *pe))
BIND(void, shmem_getmem, (void *to, void *from, int *n, int *pe), shmem_char_get(to, from, *n, *pe))
BIND(void, shmem_double_get, (void *to, void *from, int *n, int *pe), shmem_double_get(to, from, *n, *pe))
BIND(void, shmem_iput32, (void *to, void *from, int *to_step, int *from_step, int *n, int *pe),
     shmem_int_iput(to, from, *to_step, *from_step, *n, *pe))
BIND(void, shmem_broadcast64, (void *to, void *from, int *n, int *root, int *start, int *step, int *size, long *sync),
     shmem_broadcast64(to, from, *n, *root, *start, *step, *size, sync))
