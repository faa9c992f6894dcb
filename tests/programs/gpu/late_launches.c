/* Looks its kernels up on driver_double.c, and launches them once it has read a line. Each has its own count. */
#include <stdio.h>
#include <string.h>

int cuModuleGetFunction(void **, void *, const char *), cuLibraryGetKernel(void **, void *, const char *);
int cuLaunchKernel(void *, unsigned), cuFuncGetName(const char **, void *);

static void launch(void *kernel, int times)
{
	while (times--)
		cuLaunchKernel(kernel, 0);
}

int main(void)
{
	void *function, *kernel, *garbled, *fresh;
	const char *name, *no_handle[] = {"first", "second", "third", "fourth"};

	cuModuleGetFunction(&function, NULL, "_Z5saxpyifPfS_");
	cuLibraryGetKernel(&kernel, NULL, "triton_fused_0");
	cuModuleGetFunction(&garbled, NULL, "abc\x1b[2J");
	puts("ready");
	fflush(stdout);
	getchar();
	cuModuleGetFunction(&fresh, NULL, "fresh");
	launch(fresh, 1);
	launch(function, 2);
	launch(kernel, 3);
	launch(garbled, 4);
	launch(no_handle, 5);
	/* The handle now stands for another kernel, by a look-up that the probes do not see. */
	cuFuncGetName(&name, function);
	strcpy((char *)name, "reused");
	launch(function, 6);
}
