/* mpi_parties MODE, on 4 ranks: calls whose communicators and peers are known by construction. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define NO_STATUS MPI_STATUS_IGNORE
#define MANY 100 /* more requests than the probes list */
#define LATE_US 300000

static int me, size, x[MANY + 1], done;
static MPI_Request requests[MANY];
static MPI_Status statuses[MANY];

static MPI_Comm split(int colour, int key, const char *name) {
    MPI_Comm comm;
    MPI_Comm_split(WORLD, colour, key, &comm);
    MPI_Comm_set_name(comm, name);
    return comm;
}

static void barriers(MPI_Comm comm, int count) {
    while (count--)
        MPI_Barrier(comm);
}

static void say(const char *word) {
    char line[64];
    if (write(1, line, sprintf(line, "%s %d\n", word, getpid())) < 0)
        abort();
}

/* Each of these is freed, so that the next has its context ID and often its handle. */
static void communicators(void) {
    MPI_Comm comm = split(me / 2, me, "row"), inter;
    barriers(comm, 3);
    MPI_Comm_free(&comm);
    comm = split(me % 2, -me, "column");
    barriers(comm, 5);
    MPI_Intercomm_create(comm, 0, WORLD, 3 - me % 2, 5, &inter);
    MPI_Comm_set_name(inter, "inter");
    barriers(inter, 2);
    MPI_Comm_free(&inter);
    MPI_Comm_free(&comm);
    /* These two differ only in their members. */
    for (int alone = 1; alone <= 2; alone++) {
        comm = split(me == alone, me, "twin");
        barriers(comm, alone);
        MPI_Comm_free(&comm);
    }
    /* More than a process may have. */
    for (int i = 0; i < 300; i++) {
        MPI_Comm_dup(MPI_COMM_SELF, &comm);
        MPI_Comm_set_name(comm, "again");
        barriers(comm, 1);
        MPI_Comm_free(&comm);
    }
    comm = split(0, (int[]){2, 0, 3, 1}[me], "shuffled");
    MPI_Ibarrier(comm, requests);
    MPI_Wait(requests, NO_STATUS);
    /* More than a thread keeps at hand. */
    MPI_Comm copies[12];
    for (int i = 0; i < 12; i++) {
        MPI_Comm_dup(WORLD, copies + i);
        MPI_Comm_set_name(copies[i], "copy");
    }
    for (int i = 0; i < 24; i++)
        MPI_Bcast(x, 0, MPI_INT, 0, copies[i % 12]);
}

/* Rank 0 receives in each way on a communicator of its own, which has the ranks in reverse. */
static MPI_Comm late_message(const char *name, int sender) {
    MPI_Comm comm = split(0, -me, name);
    if (me == sender) {
        usleep(LATE_US);
        MPI_Send(x, 1, MPI_INT, 3, 0, comm);
    }
    return comm;
}

static void peers(void) {
    MPI_Comm comm = late_message("wait", 1);
    if (me == 0) {
        MPI_Irecv(x, 1, MPI_INT, 2, 0, comm, requests);
        MPI_Wait(requests, NO_STATUS);
    }
    comm = late_message("any", 1);
    if (me == 0)
        MPI_Recv(x, 1, MPI_INT, MPI_ANY_SOURCE, 0, comm, NO_STATUS);
    comm = late_message("persistent", 2);
    if (me == 0) {
        MPI_Recv_init(x, 1, MPI_INT, 1, 0, comm, requests);
        MPI_Start(requests);
        MPI_Wait(requests, NO_STATUS);
        MPI_Request_free(requests);
    }
    comm = late_message("waitany", 3);
    if (me == 0) {
        MPI_Irecv(x, 1, MPI_INT, 3, 0, comm, requests);
        MPI_Irecv(x + 1, 1, MPI_INT, 0, 0, comm, requests + 1);
        MPI_Waitany(2, requests, &done, NO_STATUS);
        MPI_Cancel(requests);
        MPI_Request_free(requests);
    }
    comm = late_message("sendrecv", 3);
    if (me == 0)
        MPI_Sendrecv(x, 1, MPI_INT, 2, 0, x + 1, 1, MPI_INT, 0, 0, comm, NO_STATUS);
    if (me == 1)
        MPI_Recv(x, 1, MPI_INT, 3, 0, comm, NO_STATUS);
}

/* Rank 0 waits once for three messages from rank 1 and one from rank 2, and then for many from rank 3. */
static void waitall(void) {
    MPI_Comm comm = split(0, me, "waitall");
    for (int i = 0; i < 4; i++) {
        if (me == 0)
            MPI_Irecv(x + i, 1, MPI_INT, i < 3 ? 1 : 2, i, comm, requests + i);
    }
    MPI_Barrier(WORLD);
    usleep(me ? LATE_US : 0);
    for (int i = 0; i < 4; i++) {
        if (me == (i < 3 ? 1 : 2))
            MPI_Send(x, 1, MPI_INT, 0, i, comm);
    }
    if (me == 0)
        MPI_Waitall(4, requests, statuses);
    for (int i = 0; i < MANY && me == 0; i++)
        MPI_Irecv(x + i, 1, MPI_INT, 3, i, comm, requests + i);
    MPI_Barrier(WORLD);
    for (int i = 0; i < MANY && me == 3; i++)
        MPI_Send(x, 1, MPI_INT, 0, i, comm);
    if (me == 0)
        MPI_Waitall(MANY, requests, statuses);
}

static void polls(void) {
    MPI_Comm comm = late_message("test", 1);
    if (me == 0) {
        MPI_Irecv(x, 1, MPI_INT, 2, 0, comm, requests);
        while (MPI_Test(requests, &done, NO_STATUS), !done)
            usleep(1000);
    }
    comm = late_message("iprobe", 2);
    if (me == 0) {
        while (MPI_Iprobe(1, 0, comm, &done, NO_STATUS), !done)
            usleep(1000);
        MPI_Recv(x, 1, MPI_INT, 1, 0, comm, NO_STATUS);
    }
}

/* The modes below never end. `reversed` has the ranks in reverse. */
static void hang(MPI_Comm reversed) {
    if (me == 0) {
        MPI_Irecv(x, 1, MPI_INT, 2, 8, reversed, requests);
        MPI_Isend(x + 1, 1, MPI_INT, 0, 7, reversed, requests + 1);
        MPI_Irecv(x + 2, 1, MPI_INT, 0, 6, reversed, requests + 2);
        MPI_Irecv(x + 3, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, requests + 3);
        MPI_Ibarrier(reversed, requests + 4);
        requests[5] = MPI_REQUEST_NULL;
        say("waiting");
        MPI_Waitall(6, requests, statuses);
    }
    if (me == 1 || me == 2)
        say("waiting");
    if (me == 1)
        MPI_Sendrecv(x, 1, MPI_INT, 1, 3, x + 1, 1, MPI_INT, 0, 4, reversed, NO_STATUS);
    if (me == 2)
        MPI_Recv(x, 1, MPI_INT, MPI_ANY_SOURCE, 5, reversed, NO_STATUS);
    if (me == 3) {
        usleep(LATE_US);
        MPI_Send(x, 1, MPI_INT, 3, 6, reversed);
        say("waiting");
        MPI_Bcast(x, 1, MPI_INT, 1, reversed);
    }
}

static void hang_polling(MPI_Comm reversed) {
    for (int i = 0; i < (me == 3 ? MANY : 2); i++)
        MPI_Irecv(x + i, 1, MPI_INT, i % 2, i, reversed, requests + i);
    say("waiting");
    for (;;) {
        if (me == 0)
            MPI_Testall(2, requests, &done, statuses);
        for (int i = 0; me == 1 && i < 2; i++)
            MPI_Test(requests + i, &done, NO_STATUS);
        if (me == 2)
            MPI_Iprobe(3, 9, reversed, &done, NO_STATUS);
        if (me == 3)
            MPI_Waitall(MANY, requests, statuses);
        usleep(1000);
    }
}

/* Makes requests too fast for the budget, each with a handle that has just been another peer's. */
static void hot(void) {
    MPI_Comm own = MPI_COMM_SELF;
    for (int i = 0; i % 1024 || clock() < 3 * CLOCKS_PER_SEC; i++) {
        MPI_Irecv(x, 1, MPI_INT, i % 2 ? me : 0, i % 2, i % 2 ? WORLD : own, requests);
        MPI_Send(x + 1, 1, MPI_INT, i % 2 ? me : 0, i % 2, i % 2 ? WORLD : own);
        MPI_Wait(requests, NO_STATUS);
    }
}

/* On any number of ranks: the members follow no pattern. */
static void scattered(void) {
    MPI_Comm comm = split(me == 5, me * me % 101, "scattered");
    barriers(comm, 2);
    sleep(3);
}

int main(int argc, char **argv) {
    const char *mode = argv[1];

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &me);
    MPI_Comm_size(WORLD, &size);
    if (!strncmp(mode, "hang", 4)) {
        MPI_Comm reversed = split(0, -me, "reversed");
        int early = !strcmp(mode, "hang-early");
        if (early)
            MPI_Irecv(x, 1, MPI_INT, 2, 2, reversed, requests);
        say("ready");
        while (argc > 2 && access(argv[2], F_OK))
            usleep(10000);
        if (early) {
            say("waiting");
            MPI_Wait(requests, NO_STATUS);
        }
        (strcmp(mode, "hang") ? hang_polling : hang)(reversed);
    }
    if (!strcmp(mode, "communicators"))
        communicators();
    if (!strcmp(mode, "peers"))
        peers();
    if (!strcmp(mode, "waitall"))
        waitall();
    if (!strcmp(mode, "polls"))
        polls();
    if (!strcmp(mode, "hot"))
        hot();
    if (!strcmp(mode, "scattered"))
        scattered();
    MPI_Finalize();
}
