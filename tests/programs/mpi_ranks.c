/*
 * mpi_ranks GATE [scribble | starts COMMAND | forks]: each process prints its MPI rank and its PID, and waits for the
 * file GATE. Then it sends 4 * (rank + 1) bytes to the next rank.
 *
 * scribble: it overwrites its environment, as setproctitle does. Only the environment's copy in the heap stays.
 * starts: before MPI_Init, it runs the shell command in the background.
 * forks: it forks a helper, which waits with it.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

extern char **environ;

static void await(const char *gate)
{
	while (access(gate, F_OK))
		usleep(10000);
}

int main(int argc, char **argv)
{
	const char *mode = argc > 2 ? argv[2] : "";
	int rank, size, out[16] = {0}, in[16];
	pid_t child = 0;

	if (!strcmp(mode, "starts") && !(child = fork()))
		return execl("/bin/sh", "sh", "-c", argv[3], NULL);
	for (char **entry = environ; !strcmp(mode, "scribble") && *entry; entry++) {
		char *original = *entry;

		*entry = strdup(original);
		memset(original, 0, strlen(original));
	}
	MPI_Init(NULL, NULL);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	if (!strcmp(mode, "forks") && !(child = fork())) {
		await(argv[1]);
		_exit(0);
	}
	dprintf(1, "%d %d\n", rank, getpid());
	await(argv[1]);
	if (size > 1)
		MPI_Sendrecv(out, rank + 1, MPI_INT, (rank + 1) % size, 0, in, 16, MPI_INT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD,
			     MPI_STATUS_IGNORE);
	MPI_Finalize();
	if (child)
		waitpid(child, NULL, 0);
}
