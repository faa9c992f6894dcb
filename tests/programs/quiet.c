/* Two MPI ranks, of which rank 0 waits and rank 1 does what argv[1] names. Each prints its number and PID first.
 * "listener" and "hot" then wait for SIGUSR1. A comment that starts with @ marks a line for the tests. */
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define APART __attribute__((noinline))
#define IS(name) (strcmp(argv[1], name) == 0)

enum { TAG = 6, HOT_STEPS = 400000 };

static volatile int flag;
static volatile double total;

APART static void receive(int peer) {
    int value;
    MPI_Recv(&value, 1, MPI_INT, peer, TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE); /* @receive */
    total += value;
}

APART static void poll_with_naps(int peer) {
    int value, done;
    MPI_Request request;
    MPI_Irecv(&value, 1, MPI_INT, peer, TAG, MPI_COMM_WORLD, &request);
    while (MPI_Test(&request, &done, MPI_STATUS_IGNORE), !done) usleep(20000); /* @poll */
}

/* So many calls that the budget turns their probes off. */
APART static void talk_to_self(int rank) {
    for (int step = 0, value; step < HOT_STEPS; step++) {
        MPI_Request request;
        MPI_Isend(&step, 1, MPI_INT, rank, 0, MPI_COMM_WORLD, &request);
        MPI_Recv(&value, 1, MPI_INT, rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
}

APART static void compute(void) {
    for (long step = 1; !flag; step++) total += step % 7 ? 1.0 / step : step * 0.5;
}

APART static void work_in_naps(void) {
    for (int step = 0; step < 10000; step++) usleep(50000);
}

APART static void nap_for_ever(void) {
    for (;;) usleep(50000); /* @naps */
}

APART static void spin_for_ever(void) {
    while (!flag) continue; /* @spins */
}

static void *listen_for_ever(void *none) {
    receive(MPI_ANY_SOURCE);
    return none;
}

static void *beat(void *none) {
    work_in_naps();
    return none;
}

int main(int argc, char **argv) {
    int rank, level;
    pthread_t thread;
    sigset_t cue;
    sigemptyset(&cue);
    sigaddset(&cue, SIGUSR1);
    sigprocmask(SIG_BLOCK, &cue, NULL);
    MPI_Init_thread(&argc, &argv, IS("listener") ? MPI_THREAD_MULTIPLE : MPI_THREAD_FUNNELED, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    alarm(170); /* Ends the job if the test does not. */
    dprintf(STDOUT_FILENO, "%d %d\n", rank, getpid());

    if (IS("listener") || IS("hot")) sigwaitinfo(&cue, NULL);
    if (IS("listener")) {
        pthread_create(&thread, NULL, listen_for_ever, NULL);
        for (;;) usleep(20000), MPI_Barrier(MPI_COMM_WORLD);
    }
    if (IS("hot")) talk_to_self(rank);
    if (IS("heartbeat")) pthread_create(&thread, NULL, beat, NULL);
    if (IS("polls")) poll_with_naps(1 - rank);
    if (rank == 1) {
        if (IS("computes")) compute();
        if (IS("works_in_naps")) work_in_naps();
        if (IS("runs_a_command") && system("while :; do sleep 0.05; done")) return 1;
        if (IS("naps")) nap_for_ever();
        if (IS("spins")) spin_for_ever();
        if (IS("exits")) _exit(0);
    }
    receive(1 - rank);
    return 1;
}
