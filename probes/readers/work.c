/* The bytes, process group and peer of an operation on tensors, and which operation a wait is for. */
#include "readers/description.h"
#include "readers/work.h"
#include "stack.h"

#define MAX_TENSORS 256
#define MAX_GROUP_SIZE (1 << 24)
#define GROUP_NAME_WORDS 8
#define LATEST_COLLECTIVE 1 /* a key of MAP_REQUESTS that is no Work's address */
#define UNKNOWN_GROUP ((u64)UNKNOWN_COMM << 32 | (u32)WITH_NOBODY)

/* A group's description, as its first eight bytes and the rest. */
#define WORLD_START 0x5f746c7561666564 /* "default_pg" */
#define WORLD_REST 0x6770
#define UNNAMED_START 0x656e696665646e75 /* "undefined" */
#define UNNAMED_REST 0x64

struct operation {
	u64 arguments[16];
	struct work_settings settings;
	struct tensor_abi abi;
	struct handle_key key;
	struct request request;
	u64 group;
	u64 rank;
	u64 is_world;
	u64 tensors;
	u64 count;
	u64 doubt; /* not 0 if any tensor is not as the layout says */
	u64 tensor;
	u64 element_bytes;
	u64 name[GROUP_NAME_WORDS];
	struct description description;
};

_Static_assert(sizeof(struct operation) <= sizeof(((struct thread *)0)->scratch), "the scratch space is too small");

#define OPERATION ((struct operation *)FRESH(thread)->scratch)

/* A std::string starts with the address of its text. */
INLINE long read_text(struct thread *thread, void *to, u32 size, u64 string)
{
	u64 address = user_word(thread, string);

	return read_user_string(to, size, address);
}

/* Describes the call's process group. False if the argument does not lead to one. */
INLINE bool read_group(struct thread *thread)
{
	__builtin_memset(&OPERATION->description, 0, sizeof(struct description));
	__builtin_memset(OPERATION->name, 0, sizeof(OPERATION->name));
	OPERATION->group = user_word(thread, nth(thread, OPERATION->settings.group));
	OPERATION->rank = user_int(thread, OPERATION->group + OPERATION->abi.rank_at);
	OPERATION->description.size = user_int(thread, OPERATION->group + OPERATION->abi.size_at);
	if (!OPERATION->abi.size_at || OPERATION->rank >= OPERATION->description.size ||
	    OPERATION->description.size > MAX_GROUP_SIZE)
		return false;

	/* The name is the same on all members. It is a number, or a hash of their ranks. */
	u64 backend = user_word(thread, user_word(thread, OPERATION->group + OPERATION->abi.backends_at) + OPERATION->abi.backend_at);

	if (OPERATION->abi.name_at &&
	    read_text(thread, OPERATION->name, sizeof(OPERATION->name), backend + OPERATION->abi.name_at) > 1) {
		u64 hash = 0;

#pragma unroll
		for (int i = 0; i < GROUP_NAME_WORDS; i++) {
			hash = (hash ^ OPERATION->name[i]) * 0x9e3779b97f4a7c15;
			hash ^= hash >> 32;
		}
		OPERATION->description.context = hash;
		OPERATION->description.flags = DESCRIBED_CONTEXT;
	}
	if (OPERATION->abi.description_at)
		read_text(thread, OPERATION->description.name, COMM_NAME_BYTES, OPERATION->group + OPERATION->abi.description_at);
	u64 *text = (u64 *)OPERATION->description.name;

	OPERATION->is_world = text[0] == WORLD_START && text[1] == WORLD_REST;
	if (text[0] == UNNAMED_START && text[1] == UNNAMED_REST)
		text[0] = text[1] = 0;
	if (OPERATION->is_world) {
		OPERATION->description.runs = 1;
		OPERATION->description.members[0] = (struct run){0, OPERATION->description.size, 1};
	}
	return true;
}

/* Where no launcher says who a process is, as with torch.multiprocessing.spawn, its default group does. */
INLINE void note_world(struct thread *thread)
{
	struct abi *abi = abi_of(thread);

	if (abi && abi->tensors.lacks_rank && OPERATION->is_world && !abi->mpi.family)
		abi->world = (u64)OPERATION->description.size << 32 | OPERATION->rank;
}

INLINE void read_party(struct thread *thread)
{
	u32 id = (OPERATION->description.context + OPERATION->description.size * 0x9e3779b1) | 2;

	if (!store_description(thread, &OPERATION->description, id, false))
		id = UNKNOWN_COMM;
	struct frame *frame = current_frame(FRESH(thread));

	frame->party = (u64)id << 32 | (u32)(OPERATION->settings.any_source ? WITH_ANY : WITH_ALL);
	frame->flags |= FRAME_PARTY;
	if (OPERATION->settings.tag) {
		frame->tag = nth(thread, OPERATION->settings.tag);
		frame->flags |= FRAME_TAG;
	}
	u8 peer = OPERATION->settings.destination | OPERATION->settings.source;

	if (!peer)
		return;
	/* A peer is numbered within its group, whose members are not known. */
	frame->peer = OPERATION->is_world ? nth(thread, peer) : WITH_UNKNOWN;
	frame->party = frame->party >> 32 << 32 | (u32)frame->peer;
	frame->flags |= OPERATION->is_world * FRAME_PEER;
	frame->detail_id = (s64)frame->peer;
	frame->detail_kind = OPERATION->settings.destination ? DETAIL_PEER_OUT : DETAIL_NONE;
}

INLINE void read_bytes(struct thread *thread)
{
	OPERATION->tensors = nth(thread, OPERATION->settings.tensors);
	OPERATION->count = 1;
	if (OPERATION->settings.tensors_are == TENSORS_LIST) {
		OPERATION->count = nth(thread, OPERATION->settings.tensors + 1);
	} else if (OPERATION->settings.tensors_are == TENSORS_REFERENCE) {
		OPERATION->count = user_word(thread, OPERATION->tensors + 8);
		OPERATION->tensors = user_word(thread, OPERATION->tensors);
	}
	if (!OPERATION->abi.elements_at || OPERATION->count > MAX_TENSORS)
		return;
	OPERATION->doubt = OPERATION->request.bytes = 0;
#pragma nounroll
	for (u64 i = 0; i < MAX_TENSORS && i < OPERATION->count; i++) {
		OPERATION->tensor = user_word(thread, OPERATION->tensors + 8 * i);
		/* Free of branches, each of which would multiply the verifier's work. A sparse tensor has no storage. */
		OPERATION->doubt |= (user_word(thread, OPERATION->tensor + OPERATION->abi.storage_at) - 1) >> 63;
		u64 type = (u16)user_int(thread, OPERATION->tensor + OPERATION->abi.type_at);

		OPERATION->doubt |= type / TENSOR_TYPES;
		OPAQUE(type);
		OPERATION->element_bytes = OPERATION->abi.type_bytes[type & (TENSOR_TYPES - 1)];
		u64 elements = user_word(thread, OPERATION->tensor + OPERATION->abi.elements_at);

		OPERATION->doubt |= (OPERATION->element_bytes - 1) >> 63 | elements >> 44;
		OPERATION->request.bytes += elements * OPERATION->element_bytes;
	}
	if (!OPERATION->doubt) {
		current_frame(thread)->bytes = OPERATION->request.bytes;
		current_frame(thread)->flags |= FRAME_SIZED;
	}
}

INLINE void remember(struct thread *thread, u64 handle)
{
	OPERATION->key = (struct handle_key){thread->serial, handle};
	map_update(MAP(REQUESTS), &OPERATION->key, &OPERATION->request, 0);
}

/* At the return of a call that started an operation. Its Work is the first word of its result. */
INLINE void remember_operation(struct thread *thread)
{
	struct frame *frame = current_frame(thread);

	OPERATION->request = (struct request){
		.party = frame->flags & FRAME_PARTY ? frame->party : UNKNOWN_GROUP,
		.start_ns = frame->start_ns,
		.peer = frame->peer,
		.tag = frame->tag,
		.flags = frame->flags & (FRAME_PEER | FRAME_TAG),
		.function = frame->function,
		.state = REQUEST_STARTED,
	};
	remember(thread, user_word(thread, frame->kept[0]));
	if (!OPERATION->settings.tag) /* Only sends and receives have one. */
		remember(thread, LATEST_COLLECTIVE);
}

/* Leaves 1 + the function that started the operation in kept[1], for user space. */
INLINE void begin_awaiting(struct thread *thread)
{
	struct process *process = process_at(thread->slot);
	struct frame *frame = current_frame(thread);

	frame->kept[0] = OPERATION->settings.awaits ? nth(thread, OPERATION->settings.awaits) : LATEST_COLLECTIVE;
	frame->kept[1] = 0;
	frame->party = UNKNOWN_GROUP;
	OPERATION->key = (struct handle_key){thread->serial, frame->kept[0]};
	struct request *request = map_lookup(MAP(REQUESTS), &OPERATION->key);

	if (request && process && request->start_ns > process->requests_cut_ns) {
		frame->kept[1] = request->function + 1;
		frame->party = request->party;
		frame->peer = request->peer;
		frame->tag = request->tag;
		frame->flags |= request->flags;
	}
	frame->flags |= FRAME_PARTY;
}

int read_work(struct pt_regs *regs)
{
	struct thread *thread = known_thread();
	struct point *point = thread ? point_of(thread->cookie) : NULL;
	if (!point || thread->slot < OVERFLOW_SLOTS)
		return 0;
	OPERATION->settings = *(struct work_settings *)point->settings;

	if (thread->returning) {
		if (OPERATION->settings.yields) {
			remember_operation(thread);
		} else {
			/* The Work's address may come back as that of one whose start we do not see. */
			OPERATION->key = (struct handle_key){thread->serial, current_frame(thread)->kept[0]};
			map_delete(MAP(REQUESTS), &OPERATION->key);
		}
		return leave_tail_caller(regs, thread);
	}
	if (save_arguments_to(regs, thread, current_frame(thread), OPERATION->settings.last))
		return 0;
	if (!OPERATION->settings.group) {
		begin_awaiting(thread);
		return 0;
	}
	current_frame(thread)->kept[0] = nth(thread, OPERATION->settings.yields);
	struct abi *abi = abi_of(thread);

	if (!abi || !abi->tensors.is_known)
		return 0;
	OPERATION->abi = abi->tensors;
	/* The group comes after the tensors, so finding it also shows that the arguments are as the catalog says. */
	if (!read_group(thread))
		return 0;
	note_world(thread);
	read_party(thread);
	if (OPERATION->settings.tensors)
		read_bytes(thread);
	return 0;
}
