/* PE 0 puts 5 times 800 bytes to PE 1, and gets 2 times 64 bytes from it. */
#include <shmem.h>

static long remote[100], local[100];

int main(void) {
    shmem_init();
    if (shmem_my_pe() == 0) {
        for (int step = 0; step < 5; step++) shmem_long_put(remote, local, 100, 1); /* @put */
        for (int step = 0; step < 2; step++) shmem_getmem(local, remote, 64, 1);
    }
    shmem_barrier_all();
    shmem_finalize();
    return 0;
}
