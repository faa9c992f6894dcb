/*
 * The programs. Each file of readers/ is another, which is compiled only if a run needs it.
 *
 * Every program's stack frame stays within 48 bytes. From Linux 6.13 a larger one moves to a per-CPU stack, which
 * preemption can corrupt. That is why working values live in the thread's record.
 */
#include "enter.h"
#include "leave.h"

#define MAX_TAKEN 64 /* return addresses that the kernel replaces in one thread */

int probe(struct pt_regs *regs)
{
	u64 cookie = link_cookie(regs);
	u8 role = cookie >> 24;

	if (!CONTROL->running)
		return role == ROLE_SESSION;
	/* In a session, the probed address is the instruction pointer only at entry. */
	if (role == ROLE_ENTRY || (role == ROLE_SESSION && probed_address(regs) == IP(regs)) ||
	    (role >= ROLE_SHARED_EXIT && is_passing_by(regs))) {
		/* Only a session may answer 1. To the other links of older kernels it means "remove this probe". */
		if (enter(regs, cookie) == AWAIT_RETURN)
			return 0;
		return (u8)(link_cookie(regs) >> 24) == ROLE_SESSION;
	}
	leave(regs, cookie, role >= ROLE_EXIT ? regs->sp : regs->sp - RETURN_SLOT);
	return 0;
}

/* On the sched_process_exit tracepoint, which every thread passes, and on sched_process_exec. */
int thread_ends(void *ctx)
{
	u64 *known = task_storage(MAP(THREAD_OF), current_task(), NULL, 0);
	if (!known || !*known)
		return 0;
	u32 index = *known - 1;
	struct thread *thread = thread_at(index);
	if (!thread)
		return 0;
	struct process *process = process_at(thread->slot);

	uncache_thread(thread, *known);
	*known = 0;
	if (process && process->serial == thread->serial)
		raise_to(&process->ended_cost_ns, thread->cost_ns);
	if (thread->region_depth || thread->depth > 1 || (thread->depth && !(thread->frames[0].point_flags & POINT_UNTIMED))) {
		/*
		 * It ends inside a call or a region. User space reports that, and then frees the record. The process's slot
		 * may be retired already, since user space hears of an exec before this tracepoint fires.
		 */
		thread->ended_ns = clock_ns() | 1;
		return 0;
	}
	if (process && process->serial == thread->serial)
		ADD(process->ended_communicated_ns, thread->communicated_ns);
	thread->serial = 0;
	count_taken(thread, TABLE_THREADS, -1);
	free_thread(index);
	return 0;
}

/*
 * Run by user space, for a call that is in flight. Reading the caller at entry would cost every call, and
 * now the stack holds only the trampoline. But the kernel keeps the addresses that it took in a list, newest first.
 */
int find_caller(u64 *thread_and_level)
{
	struct thread *thread = thread_at(thread_and_level[0]);
	/* Once recording has stopped the frames stand still, and the thread may be in another call at the same depth. */
	if (!thread || !CONTROL->running)
		return 0;
	struct frame *frame = frame_at(thread, thread_and_level[1]);
	u64 start_ns = *(volatile u64 *)&frame->start_ns;
	u64 taken = kernel_word(kernel_word(thread->task + UTASK_OFFSET) + RETURN_INSTANCES_OFFSET);

#pragma nounroll
	for (int step = 0; step < MAX_TAKEN && taken; step++) {
		if (kernel_word(taken + STACK_OFFSET) == frame->sp) {
			frame->found_caller = kernel_word(taken + ORIG_RET_VADDR_OFFSET);
			BARRIER();
			frame->found_for_ns = start_ns;
			break;
		}
		taken = kernel_word(taken + NEXT_OFFSET);
	}
	return 0;
}
