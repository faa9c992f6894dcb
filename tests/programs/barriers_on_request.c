/* Obeys its input, and answers each line: "load" maps libgomp, a number makes that many calls of GOMP_barrier,
 * "fork" hands over to a child, and "exec" to cat. It has no OpenMP library until it is told to load one. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

int main(void)
{
    void (*barrier)(void) = NULL;
    char line[32];
    while (fgets(line, sizeof line, stdin)) {
        if (!strcmp(line, "load\n"))
            barrier = dlsym(dlopen("libgomp.so.1", RTLD_NOW), "GOMP_barrier");
        if (!strcmp(line, "fork\n") && fork())
            return wait(NULL) < 0;
        if (!strcmp(line, "exec\n"))
            execlp("sh", "sh", "-c", "echo done; exec cat", NULL);
        for (int calls = atoi(line); calls > 0; calls--) {
            barrier(); /* the call */
            usleep(1000);
        }
        puts("done");
        fflush(stdout);
    }
    return 0;
}
