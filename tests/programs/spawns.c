/* spawns vfork|fork|thread COUNT [PROGRAM...]: runs the program, or an empty thread, COUNT times in a row. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static void *nothing(void *unused)
{
	return NULL;
}

int main(int argc, char **argv)
{
	for (int left = atoi(argv[2]); left > 0; left--) {
		pthread_t thread;
		int status;
		if (*argv[1] == 't') {
			if (pthread_create(&thread, NULL, nothing, NULL) || pthread_join(thread, NULL))
				return 1;
			continue;
		}
		if ((*argv[1] == 'v' ? vfork() : fork()) == 0) {
			execvp(argv[3], argv + 3);
			_exit(127);
		}
		if (wait(&status) < 0 || status)
			return 1;
	}
}
