/* Answers each number by running itself that many times in a row, and then with the seconds that took.
 * Each such run calls GOMP_barrier CALLS times. */
#include <spawn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <time.h>

extern char **environ;
void GOMP_barrier(void);

int main(int argc, char **argv)
{
	char *again[] = {argv[0], "child", NULL};
	int count, status;
	struct timespec began, ended;
	pid_t child;

	if (argc > 1) {
		for (int i = 0; i < CALLS; i++)
			GOMP_barrier();
		return 0;
	}
	setlinebuf(stdout);
	puts("ready");
	while (scanf("%d", &count) == 1) {
		clock_gettime(CLOCK_MONOTONIC, &began);
		while (count--)
			if (posix_spawn(&child, argv[0], NULL, NULL, again, environ) || waitpid(child, &status, 0) < 0 || status)
				return 1;
		clock_gettime(CLOCK_MONOTONIC, &ended);
		printf("%f\n", ended.tv_sec - began.tv_sec + (ended.tv_nsec - began.tv_nsec) / 1e9);
	}
}
