/* An ordinary job that also maps each of its arguments as code, and never touches them. It takes its name from $NAME. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#define OWN_MAIN
#include "ordinary.c"

int main(int argc, char **argv)
{
	if (getenv("NAME"))
		prctl(PR_SET_NAME, getenv("NAME"));
	for (int i = 1; i < argc; i++)
		if (mmap(NULL, 1 << 20, PROT_READ | PROT_EXEC, MAP_PRIVATE, open(argv[i], O_RDONLY), 0) == MAP_FAILED)
			return 1;
	return play();
}
