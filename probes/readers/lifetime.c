/*
 * Open MPI's exit handler jumps to shmem_finalize, so neither nesting nor the return address shows whose call that is.
 * One that comes after the program has ended its use of the library is not counted.
 */
#include "readers/common.h"
#include "readers/lifetime.h"

int read_lifetime(struct pt_regs *regs)
{
	struct thread *thread = known_thread();
	struct point *point = thread ? point_of(thread->cookie) : NULL;
	struct abi *abi = point ? abi_of(thread) : NULL;
	if (!abi)
		return 0;

	if (!((struct lifetime_settings *)point->settings)->ends) {
		abi->shmem_uses++;
		abi->shmem_ended = false;
	} else if (abi->shmem_ended) {
		current_frame(thread)->row = 0;
	} else if (abi->shmem_uses > 1) {
		abi->shmem_uses--;
	} else {
		abi->shmem_uses = 0;
		abi->shmem_ended = true;
	}
	return 0;
}
