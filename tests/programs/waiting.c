/* waiting MODE: 40 steps of 25 ms, which take a late rank 75 ms. Work is a sleep, so the truth holds on a busy machine. */
#include <mpi.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#define STEPS 40
#define IS(name) (!strcmp(mode, name))

static MPI_Comm service;

static __attribute__((noinline)) void work(int ms)
{
	usleep(ms * 1000);
	asm volatile("");
}

static void meet(MPI_Comm communicator)
{
	MPI_Barrier(communicator);
}

/* The call in between makes the stint before one sum another kind than that before the other. */
static __attribute__((noinline)) void sum(int then_meet)
{
	MPI_Allreduce(MPI_IN_PLACE, &(int){ 1 }, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	if (then_meet)
		meet(MPI_COMM_WORLD);
}

static void poll_with_naps(MPI_Request *request)
{
	for (int done = 0; MPI_Test(request, &done, MPI_STATUS_IGNORE), !done;)
		usleep(2000);
}

static void *await_shutdown(void *unused)
{
	MPI_Recv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 0, service, MPI_STATUS_IGNORE);
	return unused;
}

static void hand_out_work(int rank, int size)
{
	MPI_Status status;

	for (int task = 0; task < STEPS * (rank ? 1 : size - 1); task++) {
		if (rank) {
			MPI_Send(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD);
			MPI_Recv(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD, &status);
			work(50);
		} else {
			MPI_Recv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &status);
			MPI_Send(NULL, 0, MPI_INT, status.MPI_SOURCE, 0, MPI_COMM_WORLD);
		}
	}
}

int main(int argc, char **argv)
{
	const char *mode = argv[1];
	int rank, size, level;
	MPI_Comm half;
	MPI_Request request;
	pthread_t listener;

	if (IS("outside"))
		work(1500);
	MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	MPI_Comm_dup(MPI_COMM_WORLD, &service);
	MPI_Comm_split(MPI_COMM_WORLD, 2 * rank < size, rank, &half);
	if (IS("listener"))
		pthread_create(&listener, NULL, await_shutdown, NULL);
	if (IS("farm"))
		hand_out_work(rank, size);

	for (int step = 0; step < STEPS && !IS("farm"); step++) {
		int late = rank == 1;

		if (IS("stretches"))
			late = rank == step * size / STEPS;
		if (IS("steps"))
			late = rank == step % size;
		if (IS("since"))
			late &= step >= STEPS * 3 / 4;
		if (IS("fifth"))
			late &= step % 5 == 4;
		if (IS("coupled") || IS("spare"))
			late = 2 * rank < size;
		if (IS("finalize"))
			late = 0;
		if (IS("spare") && !late)
			break;
		if (IS("phases") || IS("helper")) { /* Rank 0 is late in the first half of every step, and rank 1 in the second. */
			work(rank ? 10 : 30);
			sum(0);
			work(late ? 30 : 10);
			if (IS("phases"))
				meet(MPI_COMM_WORLD);
			else
				sum(1);
			continue;
		}
		work(late ? 75 : 25);
		if (IS("naps")) {
			MPI_Ibarrier(MPI_COMM_WORLD, &request);
			poll_with_naps(&request);
			continue;
		}
		if (IS("coupled") || IS("spare"))
			meet(half);
		if (!IS("spare"))
			meet(MPI_COMM_WORLD);
	}

	if (IS("finalize") && rank == 1)
		work(2000);
	if (IS("listener")) {
		MPI_Send(NULL, 0, MPI_INT, rank, 0, service);
		pthread_join(listener, NULL);
	}
	MPI_Finalize();
	if (IS("outside"))
		work(1000);
	return 0;
}
