/* Each way in which a call of CUDA's driver API states its payload. Nothing is initialised, so every call fails. */
#include <cuda.h>

#include "ledger.h"

#define GIB (1LL << 30)
#define COPY(direction, bytes, function, ...) \
	(note(direction, #function, bytes), note("move", #function, bytes), function(__VA_ARGS__))

int main(void)
{
	static char host[8];
	CUdeviceptr device = 0x7000;
	CUarray array = (CUarray)0x8000;
	CUmemGenericAllocationHandle handle;
	void *pointer;
	size_t pitch;

	COPY("HtoD", 100, cuMemcpyHtoD, device, host, 100);
	COPY("HtoD", 5 * GIB, cuMemcpyHtoD, device, host, 5 * GIB);
	COPY("HtoD", 101, cuMemcpyHtoDAsync, device, host, 101, 0);
	COPY("DtoH", 102, cuMemcpyDtoH, host, device, 102);
	COPY("DtoH", 103, cuMemcpyDtoHAsync, host, device, 103, 0);
	COPY("DtoD", 104, cuMemcpyDtoD, device, device, 104);
	COPY("DtoD", 105, cuMemcpyDtoDAsync, device, device, 105, 0);
	COPY("unified", 106, cuMemcpy, device, device, 106);
	COPY("unified", 107, cuMemcpyAsync, device, device, 107, 0);
	COPY("DtoD", 108, cuMemcpyPeer, device, 0, device, 0, 108);
	COPY("HtoD", 109, cuMemcpyHtoA, array, 7, host, 109);
	COPY("DtoH", 110, cuMemcpyAtoHAsync, host, array, 7, 110, 0);
	COPY("DtoD", 111, cuMemcpyAtoA, array, 7, array, 7, 111);
	COPY("DtoD", 112, cuMemcpyDtoA, array, 7, device, 112);

	CUDA_MEMCPY2D flat = {.srcMemoryType = CU_MEMORYTYPE_HOST, .dstMemoryType = CU_MEMORYTYPE_ARRAY,
			      .srcPitch = 512, .WidthInBytes = 30, .Height = 7};
	COPY("HtoD", 210, cuMemcpy2D, &flat);
	flat.dstMemoryType = CU_MEMORYTYPE_HOST;
	COPY("HtoH", 210, cuMemcpy2D, &flat);
	flat.srcMemoryType = CU_MEMORYTYPE_DEVICE;
	COPY("DtoH", 210, cuMemcpy2DAsync, &flat, 0);
	MOVE(UNKNOWN, cuMemcpy2DUnaligned, NULL);
	COPY("unified", 105, cuMemcpy3D, &(CUDA_MEMCPY3D){.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
	     .dstMemoryType = CU_MEMORYTYPE_DEVICE, .WidthInBytes = 3, .Height = 5, .Depth = 7});
	COPY("DtoD", 42, cuMemcpy3DPeer, &(CUDA_MEMCPY3D_PEER){.srcMemoryType = CU_MEMORYTYPE_DEVICE,
	     .dstMemoryType = CU_MEMORYTYPE_DEVICE, .WidthInBytes = 2, .Height = 3, .Depth = 7});

	size_t sizes[300];
	for (int i = 0; i < 300; i++)
		sizes[i] = i + 1;
	COPY("unified", 6, cuMemcpyBatchAsync, &device, &device, sizes, 3, NULL, NULL, 0, 0);
	COPY("unified", 45150, cuMemcpyBatchAsync, &device, &device, sizes, 300, NULL, NULL, 0, 0);
	MOVE(UNKNOWN, cuMemcpy3DBatchAsync, 1, NULL, 0, 0);

	MOVE(11, cuMemsetD8, device, 1, 11);
	MOVE(24, cuMemsetD16Async, device, 1, 12, 0);
	MOVE(52, cuMemsetD32, device, 1, 13);
	MOVE(70, cuMemsetD2D16, device, 512, 1, 5, 7);

	MOVE(6 * GIB, cuMemAlloc, &device, 6 * GIB);
	MOVE(201, cuMemAllocAsync, &device, 201, 0);
	MOVE(202, cuMemAllocManaged, &device, 202, CU_MEM_ATTACH_GLOBAL);
	MOVE(203, cuMemAllocHost, &pointer, 203);
	MOVE(204, cuMemHostAlloc, &pointer, 204, 0);
	MOVE(205, cuMemCreate, &handle, 205, NULL, 0);
	MOVE(600, cuMemAllocPitch, &device, &pitch, 100, 6, 4);
	CALL(cuMemFree, device);

	CALL(cuLaunchKernel, NULL, 1, 1, 1, 1, 1, 1, 0, 0, NULL, NULL);
	CALL(cuLaunchKernelEx, NULL, NULL, NULL, NULL);
	CALL(cuGraphLaunch, NULL, 0);
	CALL(cuStreamSynchronize, 0);
}
