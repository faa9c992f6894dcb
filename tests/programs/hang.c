/* MPI jobs that hang, and their healthy twins. argv[1] names one. Each rank prints its number and PID when it is set.
 * A comment that starts with @ marks a line for the tests. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define APART __attribute__((noinline))

static int rank, size;
static volatile long work;

APART static void receive(MPI_Comm comm, int world) {
    int value;
    if (world)
        MPI_Recv(&value, 1, MPI_INT, 0, 77, MPI_COMM_WORLD, MPI_STATUS_IGNORE); /* @recv */
    else
        MPI_Recv(&value, 1, MPI_INT, 0, 78, comm, MPI_STATUS_IGNORE); /* @recv_reversed */
    work += value;
}

APART static void ring(void) {
    int value;
    for (int next = (rank + 1) % size;; work++) {
        MPI_Recv(&value, 1, MPI_INT, next, 5, MPI_COMM_WORLD, MPI_STATUS_IGNORE); /* @ring */
        MPI_Send(&value, 1, MPI_INT, next, 5, MPI_COMM_WORLD);
    }
}

/* It counts its polls, so its variables change although it gets nowhere. */
APART static void poll_in_vain(int nap_us) {
    int value, done = 0;
    long polls = 0;
    MPI_Request request;
    MPI_Irecv(&value, 1, MPI_INT, 0, 9, MPI_COMM_WORLD, &request);
    while (!done) {
        MPI_Test(&request, &done, MPI_STATUS_IGNORE); /* @poll */
        polls++;
        if (nap_us)
            usleep(nap_us);
    }
    work = polls;
}

/* It counts nothing and nearly always polls, so that it looks the same at any moment. */
APART static void poll_with_success(void) {
    static int value, done;
    static MPI_Request request;
    for (;;) {
        MPI_Irecv(&value, 1, MPI_INT, 0, 9, MPI_COMM_WORLD, &request);
        do
            MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        while (!done);
    }
}

APART static void compute(void) {
    for (;;) work++; /* @compute */
}

/* The parent of a vfork is in uninterruptible sleep until the child ends. */
APART static void block(void) {
    if (vfork() == 0) {
        sleep(60);
        _exit(0);
    }
}

int main(int argc, char **argv) {
    MPI_Comm reversed;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
    printf("%d %d\n", rank, getpid());
    fflush(stdout);
#define IS(name) (strcmp(argv[1], name) == 0)

    if (IS("ring")) ring();
    if (IS("healthy"))
        for (;;) MPI_Barrier(MPI_COMM_WORLD);
    if (IS("counting"))
        for (long step = 0;; step++) MPI_Bcast(&step, 1, MPI_LONG, step % size, MPI_COMM_WORLD);
    while (IS("slow")) {
        if (rank == 0) usleep(100000);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    while (IS("healthy_poll") && rank == 0) {
        usleep(50000);
        MPI_Send(&rank, 1, MPI_INT, 1, 9, MPI_COMM_WORLD);
    }
    if (rank == 1) {
        if (IS("recv") || IS("reversed")) receive(reversed, IS("recv"));
        if (IS("poll") || IS("napping_poll")) poll_in_vain(IS("poll") ? 0 : 10000);
        if (IS("healthy_poll")) poll_with_success();
        if (IS("compute")) compute();
        if (IS("sleep")) sleep(60); /* @sleep */
        if (IS("block")) block();
        if (IS("exit")) _exit(0);
    }
    MPI_Barrier(MPI_COMM_WORLD); /* @barrier */
    MPI_Finalize();
    return 0;
}
