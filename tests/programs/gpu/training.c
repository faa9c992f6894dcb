/*
 * training FOLDER STEPS HOST_MS GPU_MS LAST: one rank of a job on the doubles of libcuda and NCCL. Each step works on the
 * host, launches a kernel, issues an all-reduce and waits for the stream. Ranks 1 and 2 also share a communicator, on
 * which they reduce once. After the steps, a rank whose LAST is 1 makes one more.
 *
 * It reads a line before it joins the others, before that last one and before it ends, and prints one when it gets there.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int cuModuleGetFunction(void **, void *, const char *), cuLaunchKernel(void *, unsigned), cuStreamSynchronize(void *);
int ncclCommInitRank(void **, int, const char *, int), ncclAllReduce(void *, void *, size_t, int, int, void *, void *);
int ncclReduce(void *, void *, size_t, int, int, int, void *, void *);

int cuEventSynchronize(void *);

static volatile int has_stepped;

/* Like PyTorch's thread for the backward pass, it makes far more calls than the main thread, and waits in none. */
static void *help(void *unused)
{
	while (!has_stepped && !cuEventSynchronize(NULL))
		usleep(10000);
	return NULL;
}

static void await_line(const char *word)
{
	puts(word);
	fflush(stdout);
	getchar();
}

static void *join(const char *folder, const char *name, int size, int rank)
{
	char id[4096];
	void *comm;

	snprintf(id, sizeof(id), "%s/%s", folder, name);
	return ncclCommInitRank(&comm, size, id, rank) ? NULL : comm;
}

int main(int count, char **words)
{
	int rank = atoi(getenv("RANK")), steps = atoi(words[2]), host_ms = atoi(words[3]), gpu_ms = atoi(words[4]);
	void *kernel;

	cuModuleGetFunction(&kernel, NULL, "forward");
	await_line("started");
	void *world = join(words[1], "world", atoi(getenv("WORLD_SIZE")), rank);

	if (rank == 1 || rank == 2)
		ncclReduce(NULL, NULL, 1, 7, 0, 0, join(words[1], "pair", 2, rank - 1), NULL);
	pthread_t helper;

	pthread_create(&helper, NULL, help, NULL);
	for (int step = 0; step < steps; step++) {
		usleep(host_ms * 1000); // @load
		cuLaunchKernel(kernel, gpu_ms * 1000);
		ncclAllReduce(NULL, NULL, 256, 7, 0, world, NULL);
		cuStreamSynchronize(NULL); // @sync
	}
	has_stepped = 1;
	await_line("stepped");
	if (atoi(words[5])) {
		ncclAllReduce(NULL, NULL, 256, 7, 0, world, NULL);
		cuStreamSynchronize(NULL);
	}
	await_line("done");
}
