/*
 * The frame of the programs here. Each defines `on_error`, which runs inside an MPI_Send, and `act`.
 * They print "ready", wait for a line, act, call MPI_Barrier 100 times, print "done", wait for a line, and exit with 7.
 */
#include <mpi.h>
#include <stdio.h>

#define ROUNDS 10

static void on_error(MPI_Comm *comm, int *code, ...);
static void act(void);

/* Inlined, so that each use has a return address of its own. */
static inline __attribute__((always_inline)) int failing_send(void)
{
	return MPI_Send("", 0, MPI_BYTE, 99, 0, MPI_COMM_WORLD);
}

static void say_and_wait(const char *word)
{
	puts(word);
	fflush(stdout);
	getchar();
}

static int play(void)
{
	MPI_Errhandler handler;
	int provided;

	MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &provided);
	MPI_Comm_create_errhandler(on_error, &handler);
	MPI_Comm_set_errhandler(MPI_COMM_WORLD, handler);
	say_and_wait("ready");
	act();
	for (int i = 0; i < 100; i++)
		MPI_Barrier(MPI_COMM_WORLD);
	say_and_wait("done");
	MPI_Finalize();
	return 7;
}

#ifndef OWN_MAIN
int main(void)
{
	return play();
}
#endif
