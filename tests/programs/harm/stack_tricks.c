/*
 * What the kernel's return probes assume about a stack, one trick for each argument. `outer` and `inner` are probed.
 * Each trick is played inside a call to `outer`, three times, and `inner` is then called 5 more times.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define FUNCTION __attribute__((noipa))

static volatile int sum, is_child, levels;
static sigjmp_buf landing;
static void (*at_bottom)(void);

FUNCTION void outer(void (*trick)(void))
{
	trick();
	sum++;
}

FUNCTION void inner(void (*trick)(void))
{
	if (trick)
		trick();
	sum++;
}

static void call_inner(void) { inner(NULL); sum++; }
static void jump(void) { siglongjmp(landing, 1); }
static void nothing(void) {}

static void descend(void)
{
	inner(--levels ? descend : at_bottom);
	sum++;
}

static void deep(void)
{
	levels = 100, at_bottom = nothing;
	descend();
}

static void jump_from(int depth)
{
	levels = depth, at_bottom = jump;
	if (!sigsetjmp(landing, 1))
		descend();
}

static void shallow_jump(void) { jump_from(5); }
static void deep_jump(void) { jump_from(100); }

static void await_child(void)
{
	int status;

	wait(&status);
	sum += status;
}

/* The child returns from a call that it never entered. */
static void forks(void)
{
	if (!(is_child = !fork()))
		await_child();
}

static void vforks(void)
{
	if (!vfork())
		_exit(3);
	await_child();
}

static void leave_thread(void) { pthread_exit(NULL); }
static void *thread_main(void *unused) { inner(leave_thread); return NULL; }

static void thread_exits(void)
{
	pthread_t thread;

	pthread_create(&thread, NULL, thread_main, NULL);
	pthread_join(thread, NULL);
}

static void on_signal(int number) { inner(call_inner); inner(NULL); sum++; }
static void on_signal_jump(int number) { inner(jump); sum++; }

static void signalled(void (*handler)(int), int flags)
{
	sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL);
	if (!sigsetjmp(landing, 1))
		raise(SIGUSR1);
}

static void same_stack(void) { signalled(on_signal, 0); }
static void alternate_stack(void) { signalled(on_signal, SA_ONSTACK); }
static void alternate_stack_jump(void) { signalled(on_signal_jump, SA_ONSTACK); }

#define TRICK(name) if (!strcmp(argv[1], #name)) trick = name

int main(int argc, char **argv)
{
	char stack[1 << 16];
	void (*trick)(void) = NULL;

	TRICK(deep); TRICK(shallow_jump); TRICK(deep_jump); TRICK(forks); TRICK(vforks); TRICK(thread_exits);
	TRICK(same_stack); TRICK(alternate_stack); TRICK(alternate_stack_jump);
	sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
	for (int i = 0; i < 3; i++) {
		outer(trick);
		if (is_child)
			_exit(5);
	}
	for (int i = 0; i < 5; i++)
		inner(NULL);
	printf("%d\n", sum);
	return 0;
}
