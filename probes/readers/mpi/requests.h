/* Persistent requests. What MPI_Send_init is told is counted at each MPI_Start, as that is when the data moves. */
#pragma once

#include "readers/mpi/handles.h"

#define REQUESTS_AT_ONCE 32

INLINE struct handle_key *request_key(struct thread *thread, u64 address)
{
	WORK->key = (struct handle_key){thread->serial, 0};
	read_user(&WORK->key.handle, handle_bytes(thread), address);
	return &WORK->key;
}

/* At the return of the call that made the request. What was read at its entry has waited in the frame, unmarked. */
INLINE void remember_request(struct thread *thread, struct frame *frame)
{
	if (frame->flags & FRAME_FAILED)
		return;
	*CALL = (struct request){frame->bytes, frame->detail_id, frame->peer, frame->tag, (u8)frame->kept[1], frame->kept[1] >> 8};
	struct handle_key *key = request_key(thread, frame->kept[0]);

	map_update(MAP(REQUESTS), key, CALL, 0);
}

/* One call can start sends to many peers, and a frame has room for one, so they are counted here. */
INLINE void count_started_send(struct thread *thread, struct request *request)
{
	thread->key = (struct detail_key){thread->slot, current_frame(thread)->function, request->detail_kind, request->detail_id};
	struct detail *detail = detail_for(FRESH(thread));

	if (!detail)
		return;
	ADD(detail->calls, 1);
	if (request->flags & FRAME_SIZED)
		ADD(detail->bytes, request->bytes);
	else
		ADD(detail->unsized, 1);
}

/* Adds up the next few requests. The call keeps only the flags that hold for all of them. */
INLINE void start_requests(struct thread *thread)
{
#pragma nounroll
	for (int i = 0; i < REQUESTS_AT_ONCE && WORK->left > 0; i++) {
		struct handle_key *key = request_key(thread, WORK->counts);
		struct request *request = map_lookup(MAP(REQUESTS), key);

		WORK->counts += handle_bytes(thread);
		WORK->left--;
		CALL->flags &= request ? request->flags : 0;
		if (!request)
			continue;
		CALL->bytes += request->bytes;
		CALL->peer = request->peer;
		CALL->tag = request->tag;
		if (request->detail_kind)
			count_started_send(thread, request);
	}
}
