// Launches kernels in each of HIP's ways. Only its host side is compiled, so link it with no_gpu_code.c.
#include <hip/hip_runtime_api.h>

#define __global__ __attribute__((global))

// As hip_ext.h declares it. That header needs the GPU's libraries.
hipError_t hipExtModuleLaunchKernel(hipFunction_t, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t, size_t,
				    hipStream_t, void **, void **, hipEvent_t, hipEvent_t, uint32_t);

__global__ void fill(float *) {}
extern "C" __global__ void plain() {}

namespace math {
template <class T> __global__ void scale(T *) {}
}

int main()
{
	for (int i = 0; i < 3; i++)
		fill<<<1, 1>>>(nullptr);
	for (int i = 0; i < 4; i++)
		math::scale<<<1, 1>>>((double *)nullptr);
	for (int i = 0; i < 2; i++)
		(void)hipLaunchKernel((void *)plain, 1, 1, nullptr, 0, 0);
	(void)hipExtModuleLaunchKernel((hipFunction_t)0x1234, 1, 1, 1, 1, 1, 1, 0, 0, nullptr, nullptr, 0, 0, 0);
}
