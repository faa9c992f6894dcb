/*
 * A test double for NCCL, on driver_double.c. As in the real one, a collective returns at once, and the stream then
 * stands until every member has reached it. The members of a communicator meet in the file that its ID names.
 * With -DOLD it has no hash, no counts of its own and no table of its communicators.
 */
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

extern "C" {
#include "doubles.h"
}

struct meeting {
	long arrived[8], arrival_ns[8][2];
};

struct ncclComm {
	struct meeting *meeting;
	char channels[70000];
	unsigned long hash;
	int rank, size;
	unsigned long launched[5];
};

struct ncclKernelPlan {
	ncclComm *comm;
	int function;
};

#ifndef OLD
ncclComm **ncclComms = new ncclComm *[8]();
int nNcclComms;

__attribute__((noipa)) void ncclProfilerStartTaskEvents(ncclKernelPlan *plan)
{
	__atomic_fetch_add(&plan->comm->launched[plan->function], 1, __ATOMIC_RELAXED);
}
#endif

static __attribute__((noipa)) int check(const void *pointer) { return pointer ? 0 : 4; }

static long meet(void *communicator, long arrival_ns)
{
	ncclComm *comm = (ncclComm *)communicator;
	volatile struct meeting *meeting = comm->meeting;
	long turn = meeting->arrived[comm->rank];

	meeting->arrival_ns[comm->rank][turn % 2] = arrival_ns;
	meeting->arrived[comm->rank] = turn + 1;
	for (int peer = 0; peer < comm->size; peer++) {
		while (meeting->arrived[peer] <= turn)
			usleep(200);
		if (meeting->arrival_ns[peer][turn % 2] > arrival_ns)
			arrival_ns = meeting->arrival_ns[peer][turn % 2];
	}
	return arrival_ns;
}

static int enqueue(ncclComm *comm, int function)
{
#ifndef OLD
	ncclKernelPlan plan = {comm, function};

	ncclProfilerStartTaskEvents(&plan);
#endif
	double_enqueue({0, 0, meet, comm});
	return 0;
}

#define NCCL(name, ...) \
	int p##name(__VA_ARGS__) __attribute__((alias(#name))); \
	API name(__VA_ARGS__)

extern "C" {
NCCL(ncclGetUniqueId, void *id) { return 0; }

NCCL(ncclCommInitRank, ncclComm **made, int size, const char *id, int rank)
{
	ncclComm *comm = *made = new ncclComm();
	int file = open(id, O_RDWR | O_CREAT, 0600);

	if (ftruncate(file, sizeof(meeting)))
		return 2;
	comm->meeting = (meeting *)mmap(NULL, sizeof(meeting), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	comm->rank = rank;
	comm->size = size;
#ifndef OLD
	while (*id)
		comm->hash = comm->hash * 131 + *id++;
	ncclComms[nNcclComms++] = comm;
#endif
	return 0;
}

NCCL(ncclCommUserRank, ncclComm *comm, int *rank) { return check(comm) ?: check(rank) ?: (*rank = comm->rank, 0); }
NCCL(ncclCommCount, ncclComm *comm, int *size) { return check(comm) ?: check(size) ?: (*size = comm->size, 0); }
NCCL(ncclAllReduce, void *, void *, size_t count, int type, int operation, ncclComm *comm, void *) { return enqueue(comm, 4); }
NCCL(ncclReduce, void *, void *, size_t count, int type, int operation, int root, ncclComm *comm, void *) { return enqueue(comm, 1); }
}
