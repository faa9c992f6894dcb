/* Each way in which a call of HIP states its payload. No GPU is visible, so every call fails. */
#include <hip/hip_runtime_api.h>

#include "../ledger.h"

#define GIB (1LL << 30)
#define COPY(direction, bytes, function, ...) \
	(note(direction, #function, bytes), note("move", #function, bytes), function(__VA_ARGS__))

int main(void)
{
	static char host[8];
	void *device = (void *)0x7000, *pointer;
	hipArray_t array = (hipArray_t)0x8000;
	size_t pitch;

	COPY("HtoD", 5 * GIB, hipMemcpy, device, host, 5 * GIB, hipMemcpyHostToDevice);
	COPY("DtoH", 100, hipMemcpy, host, device, 100, hipMemcpyDeviceToHost);
	COPY("HtoH", 101, hipMemcpyAsync, host, host, 101, hipMemcpyHostToHost, 0);
	COPY("unified", 102, hipMemcpyWithStream, host, device, 102, hipMemcpyDefault, 0);
	COPY("HtoD", 103, hipMemcpyHtoD, device, host, 103);
	COPY("DtoH", 104, hipMemcpyDtoHAsync, host, device, 104, 0);
	COPY("DtoD", 105, hipMemcpyDtoD, device, device, 105);
	COPY("DtoD", 106, hipMemcpyPeerAsync, device, 0, device, 1, 106, 0);
	COPY("HtoD", 107, hipMemcpyToSymbol, device, host, 107, 7, hipMemcpyHostToDevice);
	COPY("DtoH", 108, hipMemcpyFromSymbolAsync, host, device, 108, 7, hipMemcpyDeviceToHost, 0);
	COPY("HtoD", 109, hipMemcpyHtoA, array, 7, host, 109);
	COPY("DtoH", 110, hipMemcpyAtoH, host, array, 7, 110);
	COPY("HtoD", 111, hipMemcpyToArray, array, 7, 8, host, 111, hipMemcpyHostToDevice);
	COPY("DtoD", 210, hipMemcpy2D, device, 512, device, 512, 30, 7, hipMemcpyDeviceToDevice);
	COPY("HtoD", 217, hipMemcpy2DToArray, array, 1, 2, host, 512, 31, 7, hipMemcpyHostToDevice);
	COPY("DtoH", 224, hipMemcpy2DFromArrayAsync, host, 512, array, 1, 2, 32, 7, hipMemcpyDeviceToHost, 0);
	COPY("HtoD", 105, hipMemcpy3D, &(struct hipMemcpy3DParms){.extent = {3, 5, 7}, .kind = hipMemcpyHostToDevice});
	MOVE(231, hipMemcpyParam2D, &(hip_Memcpy2D){.srcPitch = 512, .WidthInBytes = 33, .Height = 7});
	MOVE(UNKNOWN, hipDrvMemcpy3D, &(HIP_MEMCPY3D){.WidthInBytes = 3, .Height = 5, .Depth = 7});

	MOVE(112, hipMemsetAsync, device, 1, 112, 0);
	MOVE(113, hipMemsetD8, device, 1, 113);
	MOVE(228, hipMemsetD16, device, 1, 114);
	MOVE(460, hipMemsetD32Async, device, 1, 115, 0);
	MOVE(238, hipMemset2D, device, 512, 1, 34, 7);

	MOVE(116, hipMalloc, &pointer, 116);
	MOVE(117, hipHostMalloc, &pointer, 117, 0);
	MOVE(118, hipMallocManaged, &pointer, 118, hipMemAttachGlobal);
	MOVE(119, hipExtMallocWithFlags, &pointer, 119, 0);
	MOVE(120, hipMallocAsync, &pointer, 120, 0);
	MOVE(245, hipMallocPitch, &pointer, &pitch, 35, 7);

	CALL(hipFree, device);
	CALL(hipStreamSynchronize, 0);
	CALL(hipPointerGetAttributes, &(hipPointerAttribute_t){0}, host);
	CALL(hipGetErrorName, CALL(hipGetLastError));
}
