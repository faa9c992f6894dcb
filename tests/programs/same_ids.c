/* Forks children whose PIDs the probes' cache of threads could confuse. Argument: the size of that cache.
 * The parent calls GOMP_barrier 4 times. Its children call it 5, 7 and 11 times: the first shares the parent's entry in
 * the cache, the second has one of its own, and the third has the second's PID. */
#include <linux/sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

void GOMP_barrier(void);

/* Takes the first PID that is free, in steps from `pid`. Returns it once the child has ended. */
static pid_t run_child(pid_t pid, int step, int calls)
{
	struct clone_args arguments = {.exit_signal = SIGCHLD, .set_tid = (uintptr_t)&pid, .set_tid_size = 1};
	long child;

	for (int tries = 0; (child = syscall(SYS_clone3, &arguments, sizeof(arguments))) < 0; pid += step)
		if (++tries > 6)
			exit(1);
	if (!child) {
		while (calls--)
			GOMP_barrier();
		_exit(0);
	}
	waitpid(child, NULL, 0);
	GOMP_barrier();
	return child;
}

int main(int argc, char **argv)
{
	int entries = atoi(argv[1]);
	pid_t first = getpid() % entries + entries;

	GOMP_barrier();
	run_child(first, entries, 5);
	run_child(run_child(first + entries / 2, entries, 7), 0, 11);
}
