// Links libpython, as LAMMPS does. It runs its argument as Python, or with none never starts the interpreter.
#include <omp.h>
#include <stdio.h>
#include <unistd.h>

void Py_Initialize(void);
int PyRun_SimpleString(const char *);

int main(int argc, char **argv) {
    double end = omp_get_wtime() + 2;
    if (argc > 1) {
        Py_Initialize();
        return PyRun_SimpleString(argv[1]);
    }
    while (omp_get_wtime() < end)
        for (volatile int spin = 0; spin < 10000000; spin++) continue;
    puts("ready");
    fflush(stdout);
    return read(0, &end, 1);
}
