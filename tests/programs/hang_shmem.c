/* PE 1 waits for a word that nobody writes, and the others in a barrier. */
#include <shmem.h>
#include <stdio.h>
#include <unistd.h>

static long flag;

int main(void) {
    shmem_init();
    printf("%d %d\n", shmem_my_pe(), getpid());
    fflush(stdout);
    if (shmem_my_pe() == 1)
        shmem_long_wait_until(&flag, SHMEM_CMP_EQ, 1); /* @wait */
    shmem_barrier_all(); /* @barrier */
    shmem_finalize();
    return 0;
}
