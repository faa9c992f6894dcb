/* Waiting for another thread or process to block. */
#include <stdio.h>
#include <unistd.h>

/* Returns once that thread sleeps in a system call. */
static inline void await_asleep(pid_t thread)
{
	char path[64], state = 0;

	snprintf(path, sizeof path, "/proc/%d/stat", thread);
	while (state != 'S') {
		FILE *file = fopen(path, "r");

		if (!file || fscanf(file, "%*d %*s %c", &state) != 1)
			_exit(3);
		fclose(file);
		usleep(1000);
	}
}
