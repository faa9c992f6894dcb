/* A test double for libcuda, for calls that must succeed. It runs nothing. Its handles are slots, which it reuses. */
#include <string.h>

#include <cuda.h>

static char slots[64];
static int used;

#define EXPORT __attribute__((noipa)) CUresult

static CUresult new_handle(void *place, const char *name)
{
	if (!strcmp(name, "missing"))
		return CUDA_ERROR_NOT_FOUND;
	*(void **)place = &slots[used++];
	return CUDA_SUCCESS;
}

EXPORT cuInit(unsigned flags) { return CUDA_SUCCESS; }
EXPORT cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) { return new_handle(function, name); }
EXPORT cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) { return new_handle(kernel, name); }
EXPORT cuKernelGetFunction(CUfunction *function, CUkernel kernel) { return new_handle(function, ""); }
EXPORT cuModuleUnload(CUmodule module) { return used = 0; }
EXPORT cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) { return !function; }

/* A call that the library makes for itself. */
EXPORT cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
		      unsigned block_z, unsigned shared, CUstream stream, void **arguments, void **extra)
{
	return cuLaunchKernelEx(NULL, function, arguments, extra);
}

EXPORT cuStreamQuery(CUstream stream) { return stream ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_ERROR_NOT_READY; }
