/* Its threads are cancelled inside MPI. With -fexceptions, only the unwinder finds their cleanup. */
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#include "failing_send.h"

static sem_t inside;

static void on_error(MPI_Comm *comm, int *code, ...)
{
	sem_post(&inside);
	pause();
}

static void clean_up(void *unused)
{
	puts("cleaned up");
}

static void *worker(void *unused)
{
	pthread_cleanup_push(clean_up, NULL);
	failing_send();
	pthread_cleanup_pop(0);
	return NULL;
}

static void act(void)
{
	sem_init(&inside, 0, 0);
	for (int i = 0; i < ROUNDS; i++) {
		pthread_t thread;

		pthread_create(&thread, NULL, worker, NULL);
		sem_wait(&inside);
		pthread_cancel(thread);
		pthread_join(thread, NULL);
	}
}
