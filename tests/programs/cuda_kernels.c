/* Launches by the driver API, for cuda_driver_double.c. Each kernel is launched a different number of times. */
#include <stdio.h>
#include <string.h>

#include <cuda.h>

static void launch(CUfunction function, int times)
{
	while (times--)
		cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, 0, NULL, NULL);
}

static CUfunction named(const char *name)
{
	CUfunction function = NULL;

	cuModuleGetFunction(&function, NULL, name);
	return function;
}

int main(void)
{
	CUfunction function = named("_Z5saxpyifPfS_");
	CUkernel kernel;
	char name[2000];

	launch(function, 1);
	cuModuleGetFunction(&function, NULL, "missing");
	launch(function, 1);

	cuLibraryGetKernel(&kernel, NULL, "_ZN4math5scaleIdEEvPT_");
	cuLaunchKernelEx(NULL, (CUfunction)kernel, NULL, NULL);
	cuKernelGetFunction(&function, kernel);
	launch(function, 2);

	/* This one gets saxpy's handle. */
	cuModuleUnload(NULL);
	launch(named("triton_fused_0"), 4);

	/* Two that differ only after the part of a name that is kept. */
	for (int times = 5; times <= 6; times++) {
		sprintf(name, "_ZN2at6native11elementwiseI1500%01500dEEvv", times);
		launch(named(name), times);
	}
	launch((CUfunction)0x1234, 7);

	cuStreamQuery(NULL);
	cuStreamQuery((CUstream)1);
}
