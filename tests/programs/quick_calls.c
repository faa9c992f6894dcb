/* One thread calls each of a few quick functions argv[1] times, and then takes a lock that no other thread wants. */
#include <mpi.h>
#include <omp.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
    int (*volatile thread_number)(void) = omp_get_thread_num;
    int calls = atoi(argv[1]), word = 0, wrong = 0;
    double last = 0;

    MPI_Init(&argc, &argv);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    for (int i = 0; i < calls; i++) {
        double now = MPI_Wtime();
        int peer = i % 4 ? MPI_PROC_NULL : 99;

        wrong |= now < last || thread_number();
        last = now;
        wrong |= MPI_Sendrecv(&i, 1, MPI_INT, peer, 0, &word, 1, MPI_INT, MPI_PROC_NULL, 0, MPI_COMM_SELF,
                              MPI_STATUS_IGNORE) != (i % 4 ? MPI_SUCCESS : MPI_ERR_RANK);
    }
#pragma omp parallel num_threads(2)
    for (int i = 0; i < 100 * calls && omp_get_thread_num() == 0; i++) {
#pragma omp critical
        word++;
    }
    MPI_Finalize();
    return wrong;
}
