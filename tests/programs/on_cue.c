/* Prints its PID, then does what each line of its input says and answers with a line:
 *   load PATH   dlopen an OpenMP runtime
 *   unload      dlclose it
 *   call N      call its GOMP_barrier N times
 *   fork        a child takes over, and answers with its PID; the parent returns when the child reads `exit`
 *   exec        start again, with no library
 *   name TEXT   take that name
 *   retire      the main thread exits, and another takes over
 * An argument is a runtime to load before the PID is printed.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static void *runtime;
static void (*barrier)(void);

static void load(const char *path)
{
	if (!(runtime = dlopen(path, RTLD_NOW)) || !(barrier = dlsym(runtime, "GOMP_barrier")))
		exit(3);
}

static void *obey(void *main_thread)
{
	char line[4096];
	pthread_t thread;
	if (main_thread)
		pthread_join((pthread_t)main_thread, NULL);
	while (dprintf(1, "%d\n", getpid()), fgets(line, sizeof line, stdin)) {
		line[strcspn(line, "\n")] = 0;
		char *rest = line, *verb = strsep(&rest, " ");
		if (!strcmp(verb, "load")) {
			load(rest);
		} else if (!strcmp(verb, "unload")) {
			dlclose(runtime);
		} else if (!strcmp(verb, "call")) {
			for (int left = atoi(rest); left > 0; left--)
				barrier();
		} else if (!strcmp(verb, "fork")) {
			if (fork())
				wait(NULL);
		} else if (!strcmp(verb, "exec")) {
			execl("/proc/self/exe", "on_cue", NULL);
		} else if (!strcmp(verb, "name")) {
			prctl(PR_SET_NAME, rest);
		} else if (!strcmp(verb, "retire")) {
			pthread_create(&thread, NULL, obey, (void *)pthread_self());
			pthread_exit(NULL);
		} else {
			break;
		}
	}
	exit(0);
}

int main(int argc, char **argv)
{
	setbuf(stdin, NULL); /* What is read ahead would be lost to a child or an exec. */
	if (argc > 1)
		load(argv[1]);
	obey(NULL);
}
