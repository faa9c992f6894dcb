/* A job that is always in the middle of something: calls, dlopen, threads, forks, execs and signals.
 * It prints its PID, works until its input ends, and then prints whether every signal arrived and every child succeeded.
 */
#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

void GOMP_barrier(void);

static volatile sig_atomic_t received;

static void count(int number)
{
	received++;
}

static void *work(void *unused)
{
	for (int i = 0; i < 20; i++)
		GOMP_barrier();
	return NULL;
}

int main(int argc, char **argv)
{
	struct pollfd input = {.events = POLLIN};
	int sent = 0, failures = 0, status;
	work(NULL);
	if (argc > 1)
		return 0;
	signal(SIGUSR1, count);
	dprintf(1, "%d\n", getpid());
	while (poll(&input, 1, 1) == 0) {
		pthread_t thread;
		failures += dlclose(dlopen("libresolv.so.2", RTLD_NOW));
		failures += pthread_create(&thread, NULL, work, NULL) || pthread_join(thread, NULL);
		for (int i = 0; i < 20; i++, sent++)
			raise(SIGUSR1);
		if (fork() == 0) {
			work(NULL);
			execl(argv[0], argv[0], "child", NULL);
			_exit(1);
		}
		failures += wait(&status) < 0 || status;
	}
	printf("%d signals lost, %d failures\n", sent - received, failures);
}
