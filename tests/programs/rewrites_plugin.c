/* Runs the plugin argv[1], copies argv[2] over it in place, and runs that. With a third argument, it waits for a line
 * before each step. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

void GOMP_barrier(void);

static int waits;

static void step(void)
{
	if (waits) {
		puts("done");
		fflush(stdout);
		getchar();
	}
}

static void run(const char *path)
{
	void *plugin = dlopen(path, RTLD_NOW);

	step();
	((void (*)(void))dlsym(plugin, "run"))();
	printf("%d\n", *(int *)dlsym(plugin, "sum"));
	dlclose(plugin);
}

int main(int argc, char **argv)
{
	char buffer[4096];

	waits = argc > 3;
	GOMP_barrier();
	run(argv[1]);
	int from = open(argv[2], O_RDONLY), to = open(argv[1], O_WRONLY | O_TRUNC);

	for (long size; (size = read(from, buffer, sizeof(buffer))) > 0;)
		write(to, buffer, size);
	close(to);
	run(argv[1]);
}
