/* On three ranks, rank 1 blocks in one call after another. Each SIGUSR1 makes ranks 0 and 2 do their part of one call.
 * The calls are on "turned", whose ranks 0, 1 and 2 are the world's 2, 0 and 1. Rank 1 prints a line before each. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

enum { WORLD_2, WORLD_0, WORLD_1, LARGE = 1 << 20 };

static int rank, value, values[3], large[LARGE];
static sigset_t cue;
/* No instruction near a call shows these. */
static volatile int first = WORLD_0, last = WORLD_2, tag = 40;

static int next(void) {
    int signal;
    if (rank == 1) {
        (void)!write(1, "next\n", 5);
    } else {
        sigwait(&cue, &signal);
    }
    return rank == 1;
}

int main(int argc, char **argv) {
    MPI_Comm turned, made;
    MPI_Request requests[4];
    MPI_Status statuses[4], *none = MPI_STATUS_IGNORE;
    char line[32];
    sigemptyset(&cue);
    sigaddset(&cue, SIGUSR1);
    sigprocmask(SIG_BLOCK, &cue, NULL);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int i = 0; i < 12; i++) MPI_Comm_dup(MPI_COMM_WORLD, &made); /* MPICH keeps its first few apart. */
    MPI_Comm_split(MPI_COMM_WORLD, 0, (rank + 1) % 3, &turned);
    MPI_Comm_set_name(turned, "turned");
    (void)!write(1, line, sprintf(line, "%d %d\n", rank, getpid()));
    MPI_Barrier(MPI_COMM_WORLD);
#define SEND(from, tag) if (rank == from) MPI_Send(&value, 1, MPI_INT, WORLD_1, tag, turned)
#define RECEIVE(at, tag) if (rank == at) MPI_Recv(large, LARGE, MPI_INT, WORLD_1, tag, turned, none)

    if (next()) MPI_Recv(&value, 1, MPI_INT, first, tag, turned, none);
    SEND(0, 40);
    if (next()) MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, turned, none);
    SEND(2, 41);
    if (next()) MPI_Ssend(&value, 1, MPI_INT, last, tag + 2, turned);
    RECEIVE(2, 42);
    if (next()) MPI_Send(large, LARGE, MPI_INT, first, tag + 3, turned);
    RECEIVE(0, 43);
    if (next()) MPI_Probe(last, tag + 4, turned, none), MPI_Recv(&value, 1, MPI_INT, last, 44, turned, none);
    SEND(2, 44);
    if (next()) MPI_Sendrecv(large, LARGE, MPI_INT, first, tag + 5, &value, 1, MPI_INT, last, tag + 6, turned, none);
    RECEIVE(0, 45);
    SEND(2, 46);

    next(), MPI_Barrier(turned);
    next(), MPI_Bcast(&value, 1, MPI_INT, last, turned);
    next(), MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, turned);
    next(), MPI_Gather(&value, 1, MPI_INT, values, 1, MPI_INT, WORLD_1, turned);
    next(), MPI_Reduce(&value, values, 1, MPI_INT, MPI_SUM, WORLD_1, turned);
    next(), MPI_Comm_dup(turned, &made);

    if (next()) {
        MPI_Irecv(values, 1, MPI_INT, first, 47, turned, requests);
        MPI_Isend(&value, 1, MPI_INT, MPI_PROC_NULL, 0, turned, requests + 1);
        MPI_Issend(&value, 1, MPI_INT, last, 48, turned, requests + 2);
        requests[3] = MPI_REQUEST_NULL;
        MPI_Waitall(4, requests, statuses);
    }
    SEND(0, 47);
    RECEIVE(2, 48);
    if (next()) {
        MPI_Irecv(values, 1, MPI_INT, MPI_ANY_SOURCE, 49, turned, requests);
        MPI_Isend(large, LARGE, MPI_INT, first, 50, turned, requests + 1);
        MPI_Waitany(2, requests, &value, none);
        MPI_Waitall(2, requests, statuses);
    }
    SEND(2, 49);
    RECEIVE(0, 50);
    if (next()) {
        MPI_Recv_init(values, 1, MPI_INT, last, 51, turned, requests);
        MPI_Start(requests);
        MPI_Wait(requests, none);
    }
    SEND(2, 51);
    next(), MPI_Ibarrier(turned, requests);
    MPI_Waitsome(1, requests, &value, values, statuses);
    MPI_Finalize();
    return 0;
}
