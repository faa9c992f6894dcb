/* Makes the OpenMP calls that each argument, and then each line of input, asks for, and answers with a number. */
#include <omp.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

void GOMP_barrier(void), GOMP_critical_start(void), GOMP_critical_end(void);
int thread_number(void) __asm__("omp_get_thread_num"); /* so that the compiler cannot merge calls */

static omp_lock_t lock;
static pthread_t helper;
static atomic_bool calm;
static jmp_buf out;

static void *barriers(void *count)
{
	for (long i = 0; i < (long)count; i++)
		GOMP_barrier();
	return NULL;
}

static void threads(long number, long count)
{
	pthread_t started[number];

	for (int i = 0; i < number; i++)
		pthread_create(&started[i], NULL, barriers, (void *)count);
	for (int i = 0; i < number; i++)
		pthread_join(started[i], NULL);
}

static void region(void)
{
#pragma omp parallel num_threads(2)
	{
		usleep(50000);
#pragma omp barrier
		usleep(50000);
	}
}

static void nest(long depth, int jump)
{
	if (!depth && jump)
		longjmp(out, 1);
	if (depth) {
#pragma omp parallel num_threads(1)
		nest(depth - 1, jump);
	}
}

static void *wait_for_lock(void *unused)
{
	omp_set_lock(&lock);
	omp_unset_lock(&lock);
	return NULL;
}

/* A hot function, and a calm one every 5,000,000 turns. Returns the number of turns. */
static void *spin(void *unused)
{
	long turns = 0;

	for (; !calm; turns++) {
		thread_number();
		if (turns % 5000000 == 0) {
			GOMP_critical_start();
			GOMP_critical_end();
		}
	}
	return (void *)turns;
}

static long child_in_lock(void)
{
	pid_t pid = fork();

	if (!pid) {
		omp_set_lock(&lock);
		omp_set_lock(&lock);
	}
	return pid;
}

static long obey(const char *line)
{
	char word[32] = "";
	long first = 0, second = 0;
	void *result = NULL;

	sscanf(line, "%31s %ld %ld", word, &first, &second);
#define ON(name) else if (!strcmp(word, name))
	if (!*word) {
	} ON("barriers") {
		barriers((void *)first);
	} ON("threads") {
		threads(first, second);
	} ON("region") {
		region();
	} ON("nest") {
		nest(first, 0);
	} ON("jump") {
		if (!setjmp(out))
			nest(first, 1);
	} ON("block") {
		omp_set_lock(&lock);
		pthread_create(&helper, NULL, wait_for_lock, NULL);
	} ON("unblock") {
		omp_unset_lock(&lock);
		pthread_join(helper, NULL);
	} ON("spin") {
		calm = 0;
		pthread_create(&helper, NULL, spin, NULL);
	} ON("calm") {
		calm = 1;
		pthread_join(helper, &result);
	} ON("ask") {
		while (first--)
			thread_number();
	} ON("children") { /* one after another */
		while (first--)
			if (!fork())
				_exit(barriers((void *)second) != NULL);
			else
				wait(NULL);
	} ON("sleepers") {
		while (first--)
			if (!fork())
				_exit(pause());
	} ON("hang") {
		return child_in_lock();
	} ON("kill") {
		kill(first, SIGKILL);
		waitpid(first, NULL, 0);
	} else {
		exit(2);
	}
	return (long)result;
}

int main(int argc, char **argv)
{
	char line[128];

	omp_init_lock(&lock);
	setlinebuf(stdout);
	for (int i = 1; i < argc; i++)
		printf("%ld\n", obey(argv[i]));
	while (fgets(line, sizeof(line), stdin))
		printf("%ld\n", obey(line));
	return 0;
}
