/*
 * What a request was started with, for the calls that wait for it. What MPI_Send_init is told is counted at each
 * MPI_Start, as that is when the data moves.
 */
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
	if (frame->flags & FRAME_FAILED || !frame->kept[0])
		return;
	CALL->bytes = frame->bytes;
	CALL->detail_id = frame->detail_id;
	CALL->party = frame->party;
	CALL->start_ns = frame->start_ns;
	CALL->peer = frame->peer;
	CALL->tag = frame->tag;
	CALL->flags = frame->kept[1];
	CALL->function = frame->function;
	CALL->detail_kind = frame->kept[1] >> 16;
	CALL->state = SETTINGS->persistent ? REQUEST_PERSISTENT : REQUEST_STARTED;
	struct handle_key *key = request_key(thread, frame->kept[0]);
	/* A library hands out the same few handles again and again, and a look-up is cheaper than an update. */
	struct request *request = map_lookup(MAP(REQUESTS), key);

	if (request)
		*request = *CALL;
	else
		map_update(MAP(REQUESTS), &WORK->key, CALL, 0);
}

/* Its handle may come back from a call that the probes do not see. */
INLINE void end_request(struct thread *thread, u64 handle)
{
	WORK->key = (struct handle_key){thread->serial, handle};
	struct request *request = map_lookup(MAP(REQUESTS), &WORK->key);

	if (request)
		request->state = REQUEST_ENDED;
}

/* Fills in WORK->request for the handle in WORK->key. */
INLINE void read_request(struct thread *thread)
{
	WORK->request = (struct request_object){};
	if (ABI->family == FAMILY_MPICH)
		mpich_read_request(thread);
	else
		open_mpi_read_request(thread);
}

/* Whether the record is of the request that has just been read, and not of an earlier one with the same handle. */
INLINE bool is_current(struct thread *thread, struct request *request)
{
	if (request->state != REQUEST_STARTED)
		return request->state == REQUEST_PERSISTENT && !WORK->request.transient;
	/* Within one sampling window, every call is seen. */
	return request->start_ns > WORK->requests_cut_ns ||
	       (request->start_ns >= CONTROL->window_start_ns && thread->now_ns - CONTROL->window_start_ns < CONTROL->window_ns);
}

/* The place to note this poll in. A run of polls may go round several requests or messages. */
INLINE struct poll *next_poll(struct thread *thread)
{
	u64 index = WAITS->polls++;

	OPAQUE(index);
	struct poll *poll = &WAITS->recent[index % RECENT_POLLS];

	poll->start_ns = thread->now_ns;
	return poll;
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
		CALL->party = request->party;
		CALL->peer = request->peer;
		CALL->tag = request->tag;
		if (request->detail_kind)
			count_started_send(thread, request);
	}
}
