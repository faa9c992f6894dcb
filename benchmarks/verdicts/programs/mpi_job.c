/* Every MPI job of the generator. jobs.py says what the arguments mean. */
#include "plant.h"
#include <mpi.h>
#include <pthread.h>
#include "naps.h"

#define WORLD MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE
#define MOST_BYTES (1 << 16)
enum { DATA = 1, TASK, STOP, NEVER };

/* `team` is the world without its spare rank. */
static MPI_Comm team, row, column, model, control;
static int me, size, left, right, bytes, heavy;
static char out[MOST_BYTES], in[2][MOST_BYTES];

static MPI_Comm split(MPI_Comm whole, int colour, const char *name)
{
	MPI_Comm part;

	MPI_Comm_split(whole, colour, me, &part);
	if (part != MPI_COMM_NULL)
		MPI_Comm_set_name(part, name);
	return part;
}

APART static void sum(MPI_Comm comm) { sink = MPI_Allreduce(out, in[0], bytes / 8, MPI_LONG, MPI_SUM, comm); }
APART static void send_to(int peer, int tag) { sink = MPI_Send(out, bytes, MPI_CHAR, peer, tag, team); }

APART static MPI_Status receive(int peer, int tag)
{
	MPI_Status status;

	MPI_Recv(in[0], bytes, MPI_CHAR, peer, tag, team, &status);
	return status;
}

static void collectives(void)
{
	if (is("calls", "allreduce")) {
		sum(team);
	} else if (is("calls", "barrier")) {
		MPI_Barrier(team);
	} else if (is("calls", "alltoall")) {
		MPI_Alltoall(out, 1 + bytes / 32, MPI_CHAR, in[0], 1 + bytes / 32, MPI_CHAR, team);
	} else {
		MPI_Reduce(out, in[0], bytes / 8, MPI_LONG, MPI_SUM, 0, team);
		MPI_Bcast(in[0], bytes, MPI_CHAR, 0, team);
	}
}

static void post_halo(MPI_Request *requests, int tag_from_left)
{
	MPI_Irecv(in[0], bytes, MPI_CHAR, left, tag_from_left, team, requests);
	MPI_Irecv(in[1], bytes, MPI_CHAR, right, TASK, team, requests + 1);
	MPI_Isend(out, bytes, MPI_CHAR, right, DATA, team, requests + 2);
	MPI_Isend(out, bytes, MPI_CHAR, left, TASK, team, requests + 3);
}

static void halo(void)
{
	MPI_Request requests[4];
	MPI_Status statuses[4];
	int which;

	if (is("calls", "sendrecv")) {
		MPI_Sendrecv(out, bytes, MPI_CHAR, right, DATA, in[0], bytes, MPI_CHAR, left, DATA, team, IGNORE);
		MPI_Sendrecv(out, bytes, MPI_CHAR, left, TASK, in[1], bytes, MPI_CHAR, right, TASK, team, IGNORE);
		return;
	}
	post_halo(requests, DATA);
	if (is("calls", "waitall"))
		MPI_Waitall(4, requests, statuses);
	else
		for (int i = 0; i < 4; i++)
			sink = is("calls", "wait") ? MPI_Wait(requests + i, IGNORE) : MPI_Waitany(4, requests, &which, IGNORE);
}

APART static void poll_for(int count, MPI_Request *requests)
{
	MPI_Status statuses[4];
	long nap_us = number("nap_us");

	for (int done = 0;;) {
		sink = count == 1 ? MPI_Test(requests, &done, statuses) : MPI_Testall(count, requests, &done, statuses);
		if (done)
			return;
		if (nap_us)
			usleep(nap_us);
	}
}

static void polling(void)
{
	MPI_Request requests[4];

	if (is("calls", "testall"))
		post_halo(requests, DATA);
	else if (is("calls", "ibarrier"))
		MPI_Ibarrier(team, requests);
	else
		MPI_Iallreduce(out, in[0], 1, MPI_LONG, MPI_SUM, team, requests);
	poll_for(is("calls", "testall") ? 4 : 1, requests);
}

/* The first ranks are the model with more work. */
static void coupled(long step)
{
	int other = me ? 0 : heavy;

	work(me, step, me < heavy ? 100 : number("light"));
	sum(model);
	if (step % number("coupling"))
		return;
	if (is("calls", "world")) {
		sum(team);
		return;
	}
	if (me == 0 || me == heavy)
		MPI_Sendrecv(out, bytes, MPI_CHAR, other, DATA, in[0], bytes, MPI_CHAR, other, DATA, team, IGNORE);
	MPI_Bcast(in[0], bytes, MPI_CHAR, 0, model);
}

/* Rank 0 gives each worker one task, and collects all results before the next round. */
static void round_of_tasks(long step)
{
	if (me) {
		receive(0, TASK);
		work(me, step, 100);
		send_to(0, DATA);
		return;
	}
	work(me, step, 1);
	for (int worker = 1; worker < size; worker++)
		send_to(worker, TASK);
	for (int worker = 1; worker < size; worker++)
		receive(is("calls", "wildcard") ? MPI_ANY_SOURCE : worker, DATA);
}

/* Rank 0 gives the next task to whoever asks. Tasks differ in length. */
static void farm(void)
{
	if (me) {
		for (long step = 0; send_to(0, DATA), receive(0, MPI_ANY_TAG).MPI_TAG == TASK; step++)
			work(me, step, 100 + scatter(step, me) / 2);
		return;
	}
	for (long step = 0; has_step(me, step); step++) {
		work(me, step, 1);
		for (int worker = 1; worker < size; worker++)
			send_to(receive(MPI_ANY_SOURCE, DATA).MPI_SOURCE, TASK);
	}
	for (int worker = 1; worker < size; worker++)
		send_to(receive(MPI_ANY_SOURCE, DATA).MPI_SOURCE, STOP);
}

static void one_step(long step)
{
	if (is("pattern", "coupled")) {
		coupled(step);
	} else if (is("pattern", "rounds")) {
		round_of_tasks(step);
	} else if (is("pattern", "pipeline")) {
		if (me > 0)
			receive(me - 1, DATA);
		work(me, step, 100);
		if (me < size - 1)
			MPI_Ssend(out, bytes, MPI_CHAR, me + 1, DATA, team);
	} else {
		work(me, step, 100);
		if (is("pattern", "collectives"))
			collectives();
		else if (is("pattern", "halo"))
			halo();
		else if (is("pattern", "polling"))
			polling();
		else
			sum(row), sum(column);
	}
}

/* Returns only to a rank that is to hang in MPI_Finalize. */
static void hang(void)
{
	MPI_Request requests[4];
	MPI_Status statuses[4];
	int next = right, columns = number("columns");

	while (late && !is_planted(next))
		next = (next + 1) % size;
	MPI_Barrier(team); /* So that no wildcard of the last step takes a message from below. */
	if (is("fault", "hot") && is_planted(me)) {
		long usual_us = yield_us;

		yield_us = 0;
		FOR_US(CPU, 500000) {
			MPI_Irecv(in[0], 1, MPI_CHAR, me, DATA, team, requests);
			MPI_Send(out, 1, MPI_CHAR, me, DATA, team);
			MPI_Wait(requests, IGNORE);
			MPI_Isend(out, 1, MPI_CHAR, me, DATA, team, requests);
			receive(me, DATA);
			MPI_Wait(requests, IGNORE);
		}
		yield_us = usual_us;
	}
	board->rank[me].hung = 1;

	if (is("fault", "crossed")) {
		sum((me / columns + me % columns) % 2 ? row : column);
	} else if (is("fault", "requests")) {
		bytes = 8; /* So that the send which nobody receives still completes. */
		post_halo(requests, is_planted(me) ? NEVER : DATA);
		MPI_Waitall(4, requests, statuses);
		MPI_Barrier(team);
	} else if (!is_planted(me)) {
		sum(team);
	} else if (is("fault", "receives") || is("fault", "hot")) {
		receive(next, NEVER);
	} else if (is("fault", "wildcards")) {
		receive(MPI_ANY_SOURCE, NEVER);
	} else if (is("fault", "polled")) {
		MPI_Irecv(in[0], bytes, MPI_CHAR, next, NEVER, team, requests);
		poll_for(1, requests);
	} else if (is("fault", "mismatch")) {
		sink = scatter(0, 0) < 0 ? MPI_Barrier(team) : MPI_Bcast(in[0], bytes, MPI_CHAR, right, team);
	} else if (is("fault", "asleep")) {
		await_input();
	} else {
		return;
	}
	board->rank[me].hung = -1;
}

APART static void *listen_for_orders(void *none)
{
	int order;

	MPI_Recv(&order, 1, MPI_INT, MPI_ANY_SOURCE, STOP, control, IGNORE);
	return none;
}

int main(int argc, char **argv)
{
	pthread_t listener;
	int level, world_size;

	read_arguments(argv);
	work_outside("before-init");
	MPI_Init_thread(&argc, &argv, is("trap", "listener") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
	MPI_Comm_rank(WORLD, &me);
	MPI_Comm_size(WORLD, &world_size);
	size = world_size - is("trap", "spare");
	left = (me + size - 1) % size, right = (me + 1) % size, bytes = number("bytes"), heavy = number("heavy");
	team = size < world_size ? split(WORLD, me < size ? 0 : MPI_UNDEFINED, "team") : WORLD;
	if (me < size && number("columns")) {
		row = split(team, me / number("columns"), "row");
		column = split(team, me % number("columns"), "column");
	}
	if (me < size && heavy)
		model = split(team, me < heavy, me < heavy ? "atmosphere" : "ocean");
	if (is("trap", "listener")) {
		MPI_Comm_dup(WORLD, &control);
		pthread_create(&listener, NULL, listen_for_orders, NULL);
	}
	arrive(me);

	if (me < size && is("pattern", "farm"))
		farm();
	else if (me < size)
		for (long step = 0; has_step(me, step); step++)
			one_step(step);

	if (is("trap", "listener")) {
		MPI_Send(&level, 1, MPI_INT, me, STOP, control);
		pthread_join(listener, NULL);
	}
	if (size < world_size) {
		if (scatter(0, 1) < 0)
			MPI_Barrier(WORLD);
		else if (me == 0)
			MPI_Send(out, 1, MPI_CHAR, size, STOP, WORLD);
		else if (me == size)
			MPI_Recv(in[0], 1, MPI_CHAR, 0, STOP, WORLD, IGNORE);
	}
	if (number("hangs"))
		hang();
	work_on(me);
	MPI_Finalize();
	work_outside("after-finalize");
}
