/* Prints its PID, then the number of each signal that it handles, until its input ends. It ends early with SIGUSR2. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

static void name(int number)
{
	dprintf(1, "signal %d\n", number);
}

int main(void)
{
	int handled[] = {SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGTERM, SIGWINCH, SIGRTMIN + 1};
	char byte;
	for (unsigned i = 0; i < sizeof handled / sizeof *handled; i++)
		signal(handled[i], name);
	dprintf(1, "pid %d\n", getpid());
	while (read(0, &byte, 1) > 0)
		;
}
