// CUDA's runtime API, as nvcc compiles it. Given an argument, it makes only the calls that a GPU would accept.
#include "ledger.h"

#define COPY(direction, bytes, function, ...) \
	(note(direction, #function, bytes), note("move", #function, bytes), function(__VA_ARGS__))

__global__ void fill(float *x) { x[threadIdx.x] = 1; }
extern "C" __global__ void plain(float *x) { x[threadIdx.x] += 1; }

namespace math {
template <typename T> __global__ void scale(T *x) { x[threadIdx.x] *= 2; }
}

// The program's own, and no part of the runtime.
extern "C" __attribute__((noinline)) void cudaCheckError() { asm volatile("nop"); }

static void odd_shapes(char *host, void *device)
{
	cudaMemcpy3DParms box = {.extent = {3, 5, 7}, .kind = cudaMemcpyDeviceToHost};
	cudaMemcpy3DPeerParms far = {.extent = {2, 5, 7}};
	size_t pitch, sizes[] = {1, 20, 300};

	COPY("HtoD", 210, cudaMemcpy2D, device, 512, host, 512, 30, 7, cudaMemcpyHostToDevice);
	COPY("DtoH", 60, cudaMemcpy2DFromArray, host, 512, NULL, 1, 1, 20, 3, cudaMemcpyDeviceToHost);
	COPY("DtoH", 105, cudaMemcpy3D, &box);
	COPY("DtoD", 70, cudaMemcpy3DPeer, &far);
	COPY("DtoD", 71, cudaMemcpyPeer, device, 0, device, 1, 71);
	COPY("HtoD", 72, cudaMemcpyToSymbol, device, host, 72);
	COPY("unified", 321, cudaMemcpyBatchAsync, &device, &device, sizes, 3, NULL, NULL, 0, 0);
	box.srcArray = (cudaArray_t)8; // so the extent is in elements
	MOVE(UNKNOWN, cudaMemcpy3DAsync, &box);
	MOVE(35, cudaMemset2D, device, 512, 0, 5, 7);
	MOVE(600, cudaMallocPitch, &device, &pitch, 100, 6);
}

int main(int argc, char **)
{
	static char host[4096];
	float *device = NULL;
	void *arguments[] = {&device};

	MOVE(4096, cudaMalloc, &device, 4096);
	MOVE(4096, cudaMemset, device, 0, 4096);
	COPY("HtoD", 100, cudaMemcpy, device, host, 100, cudaMemcpyHostToDevice);
	COPY("DtoH", 200, cudaMemcpy, host, device, 200, cudaMemcpyDeviceToHost);
	COPY("DtoD", 300, cudaMemcpyAsync, device, device + 512, 300, cudaMemcpyDeviceToDevice);
	COPY("unified", 400, cudaMemcpyAsync, device, host, 400, cudaMemcpyDefault);
	if (argc == 1)
		odd_shapes(host, device);

	for (int i = 0; i < 3; i++)
		fill<<<1, 32>>>(device);
	for (int i = 0; i < 4; i++)
		math::scale<<<1, 32>>>(device);
	for (int i = 0; i < 5; i++)
		math::scale<<<1, 32>>>((double *)device);
	for (int i = 0; i < 2; i++)
		cudaLaunchKernel((void *)plain, 1, 32, arguments, 0, 0);
	cudaCheckError();
	return CALL(cudaDeviceSynchronize) && argc > 1;
}
