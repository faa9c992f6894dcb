/* Cancels threads inside read and pthread_cond_wait. Their destructors must run. With LIBRARY, as a library's `run`. */
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "../asleep.h"

struct Cleanup {
	const char *name;
	~Cleanup() { printf("cleaned up %s\n", name); }
};

static int ends[2];
static volatile pid_t newest;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t never = PTHREAD_COND_INITIALIZER;

static void *reads(void *)
{
	Cleanup cleanup{"read"};
	char byte;

	newest = gettid();
	return (void *)read(ends[0], &byte, 1);
}

static void *waits(void *)
{
	Cleanup cleanup{"wait"};

	pthread_mutex_lock(&mutex);
	newest = gettid();
	for (;;)
		pthread_cond_wait(&never, &mutex);
}

extern "C" int run()
{
	void *(*bodies[])(void *) = {reads, waits};
	pthread_t thread;

	if (pipe(ends))
		return 1;
	for (auto body : bodies) {
		newest = 0;
		pthread_create(&thread, NULL, body, NULL);
		while (!newest)
			usleep(1000);
		await_asleep(newest);
		pthread_cancel(thread);
		pthread_join(thread, NULL);
	}
	return 0;
}

#ifndef LIBRARY
int main()
{
	return run();
}
#endif
