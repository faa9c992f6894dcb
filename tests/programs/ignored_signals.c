/* Waits in epoll_wait while a child sends it a signal, for each of several, and prints how each wait ended. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/wait.h>
#include <unistd.h>

static void handle(int number)
{
}

static int is_asleep(pid_t pid)
{
	char path[64], state = 0;
	snprintf(path, sizeof path, "/proc/%d/stat", pid);
	FILE *file = fopen(path, "r");
	int found = fscanf(file, "%*d %*s %c", &state);
	fclose(file);
	return found == 1 && state == 'S';
}

int main(void)
{
	int numbers[] = {SIGCHLD, SIGWINCH, SIGCONT, SIGUSR1, SIGUSR2};
	signal(SIGUSR1, SIG_IGN);
	signal(SIGUSR2, handle);
	for (unsigned i = 0; i < sizeof numbers / sizeof *numbers; i++) {
		int ends[2], poller = epoll_create1(0);
		struct epoll_event event = {.events = EPOLLIN};
		if (pipe(ends) || epoll_ctl(poller, EPOLL_CTL_ADD, ends[0], &event))
			return 1;
		if (fork() == 0) {
			while (!is_asleep(getppid()))
				usleep(1000);
			kill(getppid(), numbers[i]);
			usleep(100000);
			_exit(write(ends[1], "", 1) != 1);
		}
		printf("%s\n", epoll_wait(poller, &event, 1, -1) == 1 ? "ready" : strerror(errno));
		wait(NULL);
	}
}
