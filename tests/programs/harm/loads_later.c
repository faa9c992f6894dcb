/* Makes a call, forks, and has the child load a plugin and run its `main`. The parent stays, as it was. */
#include <dlfcn.h>
#include <mpi.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	int status;

	MPI_Initialized(&status);
	if (fork() == 0) {
		MPI_Initialized(&status);
		exit(((int (*)(void))dlsym(dlopen(argv[1], RTLD_NOW), "main"))());
	}
	wait(&status);
	return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
