/* Loads libgomp and calls GOMP_barrier 100 times straight away. The first argument adds an oddity:
 *   fork      a forked worker makes 50 more calls
 *   thread    a second thread does the loading and calling
 *   exec      a second thread replaces the program with the plain one
 *   handler   SIGURG has a handler; the program raises it once, and gets urgent data on a socket once
 *   blocked   SIGURG is blocked throughout; calls again after each line of input, and says if SIGURG is pending
 *   unblocked SIGURG has a handler, and is blocked only during dlopen
 */
#include <arpa/inet.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static void (*barrier)(void);
static volatile sig_atomic_t urgent;

static void on_urgent(int number)
{
	urgent++;
}

static void mask_urgent(int how)
{
	sigset_t set;
	sigemptyset(&set);
	sigaddset(&set, SIGURG);
	sigprocmask(how, &set, NULL);
}

static void call(int times)
{
	while (times--)
		barrier();
}

static void *load_and_call(void *unused)
{
	barrier = dlsym(dlopen("libgomp.so.1", RTLD_NOW), "GOMP_barrier");
	call(100);
	return NULL;
}

static void *start_again(void *program)
{
	execl(program, program, NULL);
	return NULL;
}

static void send_urgent_data(void)
{
	struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
	socklen_t size = sizeof address;
	int listener = socket(AF_INET, SOCK_STREAM, 0), sender = socket(AF_INET, SOCK_STREAM, 0);
	bind(listener, (void *)&address, size);
	listen(listener, 1);
	getsockname(listener, (void *)&address, &size);
	connect(sender, (void *)&address, size);
	struct pollfd receiver = {accept(listener, NULL, NULL), POLLPRI};
	fcntl(receiver.fd, F_SETOWN, getpid());
	send(sender, "!", 1, MSG_OOB);
	poll(&receiver, 1, -1); /* The kernel sends the signal before the data can be read. */
}

int main(int argc, char **argv)
{
	const char *oddity = argc > 1 ? argv[1] : "";
	pthread_t thread;
	setbuf(stdout, NULL);
	if (!strcmp(oddity, "thread") || !strcmp(oddity, "exec")) {
		pthread_create(&thread, NULL, *oddity == 't' ? load_and_call : start_again, argv[0]);
		return pthread_join(thread, NULL);
	}
	if (!strcmp(oddity, "handler") || !strcmp(oddity, "unblocked"))
		signal(SIGURG, on_urgent);
	if (strstr(oddity, "blocked"))
		mask_urgent(SIG_BLOCK);
	load_and_call(NULL);

	if (!strcmp(oddity, "fork")) {
		if (fork() == 0)
			call(50);
		wait(NULL);
	} else if (!strcmp(oddity, "handler")) {
		raise(SIGURG);
		send_urgent_data();
		printf("%d\n", urgent);
	} else if (!strcmp(oddity, "unblocked")) {
		mask_urgent(SIG_UNBLOCK);
		call(100);
		printf("%d\n", urgent);
	} else if (!strcmp(oddity, "blocked")) {
		sigset_t pending, blocked;
		puts("loaded");
		while (getchar() == '\n')
			call(100);
		sigpending(&pending);
		sigprocmask(SIG_BLOCK, NULL, &blocked);
		printf("pending %d, blocked %d\n", sigismember(&pending, SIGURG), sigismember(&blocked, SIGURG));
	}
}
