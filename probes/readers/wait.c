/* The requests that an MPI call waits or polls for. At its return, its time is divided among their peers. */
#include "readers/mpi/requests.h"
#include "stack.h"

#define AWAITED_AT_ONCE 16
/* A poll for the same requests as the one before looks at them again only this often. */
#define POLLS_PER_LOOK 16
#define WAITING (&WORK->waiting)

INLINE struct awaited *awaited_at(struct thread *thread, u64 index)
{
	OPAQUE(index);
	return &WAITS->requests[index % MAX_AWAITED];
}

INLINE u64 handle_at(struct thread *thread, u64 index)
{
	u64 offset = index << WAITING->handle_shift;

	OPAQUE(offset);
	return WORK->handles[offset / 8 % MAX_AWAITED] >> offset % 8 * 8 & WAITING->handle_mask;
}

INLINE u64 bits_in(u64 mask)
{
	mask -= mask >> 1 & 0x5555555555555555;
	mask = (mask & 0x3333333333333333) + (mask >> 2 & 0x3333333333333333);
	return ((mask + (mask >> 4)) & 0x0f0f0f0f0f0f0f0f) * 0x0101010101010101 >> 56;
}

/* Reads the program's handles, and notes which of them differ from the list's. False if they cannot be read. */
INLINE bool read_handles(struct thread *thread)
{
	WAITING->handle_shift = handle_bytes(thread) == 4 ? 2 : 3;
	WAITING->handle_mask = handle_bytes(thread) == 4 ? 0xffffffff : ~0ULL;
	WAITING->listed = WAITS->count < MAX_AWAITED ? WAITS->count : MAX_AWAITED;
	WAITING->changed = 0;
	u64 bytes = (u64)WAITING->listed << WAITING->handle_shift;

	OPAQUE(bytes);
	if (bytes > sizeof(WORK->handles) || read_user(WORK->handles, bytes, WAITS->address))
		return false;
#pragma nounroll
	for (u64 i = 0; i < MAX_AWAITED && i < WAITING->listed; i++) {
		u64 difference = handle_at(thread, i) ^ awaited_at(thread, i)->handle;

		OPAQUE(difference);
		WAITING->changed |= (difference | -difference) >> 63 << i;
	}
	return true;
}

INLINE void begin_wait(struct pt_regs *regs, struct thread *thread)
{
	save_arguments(regs, thread);
	s32 count = WAITING->settings.count ? nth(FRESH(thread), WAITING->settings.count) : 1;
	u64 run_ns = current_frame(thread)->point_flags & POINT_POLL ? thread->poll_start_ns : 0;

	WAITING->again = run_ns && run_ns == WAITS->run_ns && count == WAITS->count && WAITS->polls % POLLS_PER_LOOK;
	WAITS->start_ns = 0;
	WAITS->run_ns = run_ns;
	WAITS->count = count < 0 ? 0 : count;
	WAITS->address = nth(FRESH(thread), WAITING->settings.requests);
	if (!read_handles(thread))
		WAITS->count = WAITING->listed = WAITING->again = 0;
	if (WAITING->again && !WAITING->changed)
		WAITING->next = WAITING->listed;
	else
		WAITS->active = WAITS->pending = 0;
	CACHE->phase = PHASE_LOOK;
}

/* Fills in the next few entries of the list. */
INLINE void look_at_requests(struct thread *thread)
{
#pragma nounroll
	for (int i = 0; i < AWAITED_AT_ONCE && WAITING->next < WAITING->listed; i++) {
		WORK->key = (struct handle_key){thread->serial, handle_at(thread, WAITING->next)};
		*awaited_at(thread, WAITING->next) = (struct awaited){WORK->key.handle};
		read_request(thread);
		WAITS->active |= (u64)WORK->request.active << WAITING->next;
		WAITS->pending |= (u64)WORK->request.pending << WAITING->next;
		struct request *request = WORK->request.active ? map_lookup(MAP(REQUESTS), &WORK->key) : NULL;

		if (request && is_current(thread, request)) {
			struct awaited *awaited = awaited_at(thread, WAITING->next);

			awaited->party = request->party;
			awaited->tag = request->tag;
			awaited->function = request->function;
		}
		WAITING->next++;
	}
}

INLINE void finish_looking(struct thread *thread)
{
	WAITS->start_ns = current_frame(thread)->start_ns;
	if (!WAITS->run_ns || !WAITS->count)
		return;
	struct poll *poll = next_poll(thread);

	poll->requests = WAITS->count;
	poll->awaited = WAITS->requests[0];
	if (WAITS->count > 1)
		poll->awaited.handle = WAITS->address;
}

/* Chooses the requests that the call is counted for, and those of them that share its time. */
INLINE void begin_sharing(struct thread *thread)
{
	struct frame *frame = current_frame(thread);

	WAITING->listed = WAITING->counted = WAITING->unlisted = 0;
	/* A callback that waits has taken the list over. */
	if (WAITS->start_ns != frame->start_ns)
		return;
	WAITING->is_counted = (frame->row || frame->flags & FRAME_DELEGATE) && !(thread->paused & PAUSED) &&
			      WAITING->settings.ends != ENDS_FREED;
	WAITING->share_ns = thread->now_ns - frame->start_ns + (WAITS->run_ns ? thread->poll_gap_ns : 0);
	if (!read_handles(thread))
		WAITING->changed = 0;
	/* The library sets the handle of a complete request to null, unless that is a persistent one. */
	WAITING->counted = WAITING->changed & WAITS->active;
	if (WAITING->settings.ends == ENDS_ALL || (!WAITING->changed && !WAITS->run_ns)) {
		WAITING->counted = WAITS->active;
		WAITING->unlisted = WAITS->count - WAITING->listed;
	} else if (!WAITING->changed) {
		/* Fruitless polls are charged to the requests in turn, so that one costs the same for any number. */
		u64 left = WAITS->pending & WAITS->turn ?: WAITS->pending ?: WAITS->active;

		WAITING->counted = left & -left;
		WAITS->turn = -(WAITING->counted << 1);
	}
	WAITING->timed = WAITING->counted & WAITS->pending ?: WAITING->counted;
	WAITING->share_ns /= bits_in(WAITING->timed) + WAITING->unlisted ?: 1;
	CACHE->phase = PHASE_SHARE;
}

/* Where the call is counted for the party in thread->key.id, if anywhere. */
INLINE struct detail *party_detail(struct thread *thread)
{
	thread->key.slot = thread->slot;
	thread->key.function = current_frame(thread)->function;
	thread->key.kind = DETAIL_PARTY;
	return WAITING->is_counted ? detail_for(FRESH(thread)) : NULL;
}

INLINE void share_time(struct thread *thread)
{
#pragma nounroll
	for (int i = 0; i < AWAITED_AT_ONCE && WAITING->counted; i++) {
		WAITING->next = bits_in((WAITING->counted & -WAITING->counted) - 1);
		WAITING->counted &= WAITING->counted - 1;
		thread->key.id = awaited_at(thread, WAITING->next)->party ?: UNKNOWN_PARTY;
		struct detail *detail = party_detail(thread);

		if (detail) {
			ADD(detail->calls, 1);
			ADD(detail->total_ns, WAITING->share_ns * (WAITING->timed >> WAITING->next & 1));
		}
		if (WAITING->changed >> WAITING->next & 1)
			end_request(thread, awaited_at(thread, WAITING->next)->handle);
	}
	WAITING->next = WAITING->counted ? 0 : WAITING->listed;
}

INLINE void share_with_unlisted(struct thread *thread)
{
	thread->key.id = UNKNOWN_PARTY;
	struct detail *detail = WAITING->unlisted ? party_detail(thread) : NULL;

	if (detail) {
		ADD(detail->calls, WAITING->unlisted);
		ADD(detail->total_ns, WAITING->share_ns * WAITING->unlisted);
	}
}

/* False if the library's requests cannot be told apart. */
INLINE bool prepare_wait(struct thread *thread)
{
	struct process *process = process_at(thread->slot);
	if (!process)
		return false;
	*ABI = ((struct abi *)process->abi)->mpi;
	WORK->requests_cut_ns = process->requests_cut_ns;
	struct point *point = point_of(thread->cookie);
	if (!point)
		return false;
	WAITING->settings = *(struct wait_settings *)point->settings;
	WAITING->next = 0;
	WORK->reader = own_reader(point);
	return ABI->family == FAMILY_MPICH || ABI->complete_at;
}

int read_wait(struct pt_regs *regs)
{
	struct thread *thread = known_thread();
	if (!thread)
		return 0;

	if (CACHE->phase == PHASE_ENTRY) {
		if (!prepare_wait(thread))
			return thread->returning ? leave_tail_caller(regs, thread) : 0;
		if (thread->returning)
			begin_sharing(thread);
		else
			begin_wait(regs, thread);
	}
	if (CACHE->phase == PHASE_LOOK)
		look_at_requests(thread);
	else
		share_time(thread);
	if (WAITING->next < WAITING->listed)
		tail_call(regs, MAP(READERS), WORK->reader);
	CACHE->phase = PHASE_ENTRY;
	if (!FRESH(thread)->returning) {
		finish_looking(thread);
		return 0;
	}
	share_with_unlisted(thread);
	return leave_tail_caller(regs, thread);
}
