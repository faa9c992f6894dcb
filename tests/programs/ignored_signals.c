/* Waits in epoll_wait while a child sends it a signal, for each of several, and prints how each wait ended. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/wait.h>
#include <unistd.h>

#include "asleep.h"

static void handle(int number)
{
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
			await_asleep(getppid());
			kill(getppid(), numbers[i]);
			await_asleep(getppid()); /* A signal that wakes it has done so before kill returns. */
			_exit(write(ends[1], "", 1) != 1);
		}
		printf("%s\n", epoll_wait(poller, &event, 1, -1) == 1 ? "ready" : strerror(errno));
		wait(NULL);
	}
}
