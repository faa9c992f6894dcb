/* Deadlocks and mismatches of four ranks, and long waits that are neither. argv[1] names one.
 * Each rank prints its number and PID when it is set. A comment that starts with @ marks a line for the tests. */
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define IS(name) (strcmp(argv[1], name) == 0)

static int rank, value, result;
static volatile long work;

__attribute__((noinline)) static void sum(MPI_Comm comm) {
    MPI_Allreduce(&value, &result, 1, MPI_INT, MPI_SUM, comm); /* @sum */
    work++;
}

static void *receive(void *none) {
    MPI_Recv(&result, 1, MPI_INT, rank ^ 1, 5, WORLD, MPI_STATUS_IGNORE);
    return none;
}

static void *send_later(void *none) {
    sleep(100);
    MPI_Send(&value, 1, MPI_INT, rank ^ 1, 5, WORLD);
    return none;
}

static void *doze(void *none) {
    sleep(100);
    return none;
}

int main(int argc, char **argv) {
    MPI_Comm row, column;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    pthread_t thread;
    char line[32];
    int level;
    MPI_Init_thread(&argc, &argv, IS("late_thread") || IS("joined") ? MPI_THREAD_MULTIPLE : MPI_THREAD_FUNNELED, &level);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_split(WORLD, rank / 2, rank, &row);
    MPI_Comm_split(WORLD, rank % 2, rank, &column);
    MPI_Comm_set_name(row, "row");
    MPI_Comm_set_name(column, "column");
    MPI_Barrier(WORLD);
    (void)!write(1, line, sprintf(line, "%d %d\n", rank, getpid()));

    if (IS("crossed")) sum(rank % 3 ? column : row);
    if (IS("mismatch") && rank == 2) MPI_Bcast(&value, 1, MPI_INT, 0, WORLD); /* @bcast */
    if ((IS("mismatch") || IS("skip")) && rank != 2) sum(WORLD);
    if (IS("halo")) {
        MPI_Irecv(&result, 1, MPI_INT, (rank + 3) % 4, rank == 1 ? 8 : 7, WORLD, requests);
        MPI_Isend(&value, 1, MPI_INT, (rank + 1) % 4, 7, WORLD, requests + 1);
        MPI_Waitall(2, requests, statuses); /* @waitall */
        sum(WORLD);
    }
    if (IS("wildcard") && rank < 2) MPI_Recv(&result, 1, MPI_INT, MPI_ANY_SOURCE, 5, row, MPI_STATUS_IGNORE);
    if (IS("late_thread") || IS("funneled")) {
        pthread_create(&thread, NULL, IS("funneled") ? doze : send_later, NULL);
        receive(NULL);
    }
    if (IS("joined")) {
        pthread_create(&thread, NULL, receive, NULL);
        pthread_join(thread, NULL);
    }
    while ((IS("late_rank") || IS("wildcard")) && rank == 3) work++;
    if (IS("late_rank")) MPI_Reduce(&value, &result, 1, MPI_INT, MPI_SUM, 0, WORLD), MPI_Barrier(WORLD);
    MPI_Finalize(); /* @finalize */
    return 0;
}
