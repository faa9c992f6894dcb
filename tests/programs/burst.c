/* Usage: burst THREADS CALLS. On each line of input, that many new threads call GOMP_barrier CALLS times, all at once.
 * They then wait for a lock, it prints a line, and the next line of input lets them end. */
#include <omp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

void GOMP_barrier(void);

static pthread_barrier_t all_there;
static omp_lock_t lock;
static int calls;

static void *work(void *unused)
{
	pthread_barrier_wait(&all_there);
	for (int i = 0; i < calls; i++)
		GOMP_barrier();
	pthread_barrier_wait(&all_there);
	omp_set_lock(&lock);
	omp_unset_lock(&lock);
	return unused;
}

int main(int argc, char **argv)
{
	int count = atoi(argv[1]);
	pthread_t threads[count];
	pthread_attr_t small;

	calls = atoi(argv[2]);
	pthread_attr_init(&small);
	pthread_attr_setstacksize(&small, 1 << 16);
	pthread_barrier_init(&all_there, NULL, count + 1);
	omp_init_lock(&lock);
	setlinebuf(stdout);
	for (puts("ready"); getchar() != EOF; puts("ready")) {
		omp_set_lock(&lock);
		for (int i = 0; i < count; i++)
			if (pthread_create(&threads[i], &small, work, NULL))
				return 1;
		pthread_barrier_wait(&all_there);
		pthread_barrier_wait(&all_there);
		puts("called");
		getchar();
		omp_unset_lock(&lock);
		for (int i = 0; i < count; i++)
			pthread_join(threads[i], NULL);
	}
}
