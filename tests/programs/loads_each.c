/* For each argument in turn: loads that library, calls its `run` if it has one, and unloads it. `!COMMAND` runs a
 * command instead. Then prints how often it slept in the loader, as it does each time that it is held. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

static long sleeps(void)
{
	struct rusage usage;

	getrusage(RUSAGE_SELF, &usage);
	return usage.ru_nvcsw;
}

int main(int argc, char **argv)
{
	long slept = 0;

	for (int index = 1; index < argc; index++) {
		if (*argv[index] == '!') {
			if (system(argv[index] + 1))
				return 1;
			continue;
		}
		long before = sleeps();
		void *library = dlopen(argv[index], RTLD_NOW);

		if (!library)
			return 2;
		void (*run)(void) = dlsym(library, "run");

		if (run)
			run();
		dlclose(library);
		slept += sleeps() - before;
	}
	printf("%ld\n", slept);
}
