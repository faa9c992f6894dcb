/*
 * The sampler. A timer ticks on every CPU. A tick notes where the thread that it interrupted is, and checks the state of
 * some traced threads, wherever they are. So nothing runs at a context switch, and the cost is fixed.
 *
 * Ticks cannot be preempted, so these programs may use per-CPU space and larger stack frames than the probes.
 */
#include "sampler.h"
#include "tables.h"

#define CHECKS_PER_TICK 24
#define PAGE 4096
#define TASK_UNINTERRUPTIBLE 0x2
#define TASK_DEAD 0x80
#define SAMPLING ((struct sampling *)bpf_pseudo_fd(2, MAP_SAMPLING))

static u32 (*const random_number)(void) = (void *)7;
static long (*const write_record)(void *file, const void *data, u32 size) = (void *)127;
static long (*const ring_write)(void *ring, void *data, u64 size, u64 flags) = (void *)130;
static struct pt_regs *(*const user_registers)(void *task) = (void *)175;

#define FIELD(type, address) ({ type value; read_kernel(&value, sizeof(value), address); value; })
#define POINTER(address) FIELD(u64, address)
#define REGISTER(regs, member) POINTER((u64)&member((struct pt_regs *)(regs)))
#define SP(regs) ((regs)->sp)

/* struct upid: a task's number in one PID namespace. */
struct number {
	u32 pid;
	u64 namespace;
};

INLINE u64 pid_level(u64 task)
{
	return FIELD(u32, POINTER(task + TASK_STRUCT_THREAD_PID) + PID_LEVEL);
}

INLINE struct number number_at(u64 task, u64 level)
{
	return FIELD(struct number, POINTER(task + TASK_STRUCT_THREAD_PID) + PID_NUMBERS + level * sizeof(struct number));
}

/* 0 if the task is not in that namespace. */
INLINE u32 pid_in(u64 task, u64 level, u64 namespace)
{
	struct number number = number_at(task, level);

	return pid_level(task) >= level && number.namespace == namespace ? number.pid : 0;
}

INLINE u32 uid_of(u64 task)
{
	return FIELD(u32, POINTER(task + TASK_STRUCT_REAL_CRED) + CRED_UID);
}

INLINE u64 faults_of(u64 task)
{
	return POINTER(task + TASK_STRUCT_MIN_FLT) + POINTER(task + TASK_STRUCT_MAJ_FLT);
}

INLINE struct process *recording_process(u32 slot)
{
	struct process *process = slot < OVERFLOW_SLOTS ? NULL : process_at(slot);

	return process && process->flags & PROCESS_ACTIVE && !(process->pause & PAUSED) ? process : NULL;
}

/*
 * Whether the probes know a thread to be in a wait. A frame can outlive its call if its function is sampled or untimed,
 * so such a frame does not count. Looks then find the wait. Reading a clock is no wait. `sp` is 0 if it is not known.
 */
INLINE bool is_waiting(struct thread *thread, u32 serial, u64 sp)
{
	if (!thread || thread->serial != serial || !thread->depth)
		return false;
	struct frame *frame = frame_at(thread, thread->depth - 1);
	struct point *point = point_of(frame->point);

	return point && !point->sampled && frame->hidden & SAMPLING->wait_libs && sp <= frame->sp &&
	       !(frame->point_flags & POINT_UNTIMED) && (frame->point_flags & (POINT_CHEAP | POINT_POLL)) != POINT_CHEAP;
}

INLINE u64 queue_of(u64 task)
{
	return SCHED_ENTITY_CFS_RQ < 0 ? 0 : POINTER(task + TASK_STRUCT_SE + SCHED_ENTITY_CFS_RQ);
}

/* The task may have been freed. Reading it is safe all the same, and its ID then differs. */
INLINE enum state scheduler_state(struct watch *watch)
{
	u64 task = watch->task;
	u32 state = FIELD(u32, task + TASK_STRUCT___STATE);

	if (state & TASK_DEAD || FIELD(u32, task + TASK_STRUCT_PID) != watch->kernel_tid)
		return STATE_GONE;
	if (FIELD(u8, task + TASK_STRUCT_ON_CPU))
		return STATE_RUNNING;
	if (state)
		return state & TASK_UNINTERRUPTIBLE ? STATE_IO : STATE_SLEEP;
	if (CFS_RQ_THROTTLE_COUNT >= 0 && FIELD(u32, queue_of(task) + CFS_RQ_THROTTLE_COUNT))
		return STATE_THROTTLED;
	return STATE_PREEMPTED;
}

INLINE bool watched_is_waiting(struct watch *watch, enum state state)
{
	struct thread *thread = thread_at(watch->thread - 1);

	return is_waiting(thread, watch->serial, state == STATE_RUNNING ? 0 : REGISTER(watch->regs, SP));
}

INLINE struct sample *add_sample(struct sample_key *key, u64 time_ns)
{
	void *table = SAMPLING->half ? MAP(SAMPLES_1) : MAP(SAMPLES_0);
	struct sample *sample = map_lookup(table, key);

	if (!sample) {
		struct sample zero = {};

		map_update(table, key, &zero, ONLY_IF_NEW);
		if (!(sample = map_lookup(table, key))) {
			ADD(SAMPLING->dropped, 1);
			return NULL;
		}
	}
	ADD(sample->time_ns, time_ns);
	ADD(sample->count, 1);
	return sample;
}

/* The probes add this to the process's stints when the thread's next call of MPI or SHMEM ends the stint. */
INLINE void add_to_stint(struct thread *thread, struct sample_key *key, u64 time_ns)
{
	u64 state = key->state;

	OPAQUE(state);
	if (!thread || thread->serial != key->serial || state >= STINT_STATES)
		return;
	if (thread->sampled_stint_ns != thread->stint_start_ns) {
		__builtin_memset(thread->stint_sampled_ns, 0, sizeof(thread->stint_sampled_ns));
		thread->sampled_stint_ns = thread->stint_start_ns;
	}
	thread->stint_sampled_ns[state] += time_ns;
}

/* Charges a preempted thread's time to whoever has its CPU. An idle CPU is only being slow to wake. */
INLINE void add_neighbour(struct sample_key *key, u64 time_ns)
{
	u64 task = key->task, queue = POINTER(queue_of(task) + CFS_RQ_RQ);
	u64 other = POINTER(POINTER(queue + RQ_CURR) + TASK_STRUCT_GROUP_LEADER);

	*key = (struct sample_key){0, FIELD(u32, other + TASK_STRUCT_PID), key->serial, STATE_NEIGHBOUR, FIELD(u32, queue + RQ_CPU)};
	struct sample *sample = key->address ? add_sample(key, time_ns) : NULL;

	if (sample) {
		u64 level = pid_level(task);

		read_kernel(sample->comm, sizeof(sample->comm), other + TASK_STRUCT_COMM);
		sample->pid = pid_in(other, SAMPLING->pid_level, SAMPLING->pid_namespace);
		sample->visible = uid_of(other) == uid_of(task) && pid_in(other, level, number_at(task, level).namespace);
	}
}

/* Gives all the time since a thread's last check to its present state. So its states add up to its window. */
INLINE void check(struct watch *watch, u64 now_ns)
{
	u64 time_ns = now_ns - watch->checked_ns;
	if (!watch->serial || (s64)time_ns <= 0)
		return;
	watch->checked_ns = now_ns;
	struct process *process = recording_process(watch->slot);
	if (!process || process->serial != watch->serial)
		return;
	struct sample_key key = {watch->task, 0, watch->serial, scheduler_state(watch)};
	if (key.state == STATE_GONE)
		return;

	watch->faults = faults_of(key.task);
	key.cpu = key.state == STATE_IO || key.state == STATE_SLEEP;
	if (watched_is_waiting(watch, key.state))
		key.state = STATE_WAITING;
	else if (key.state != STATE_RUNNING)
		key.address = REGISTER(watch->regs, IP);
	add_sample(&key, time_ns);
	add_to_stint(thread_at(watch->thread - 1), &key, time_ns);
	if (key.state == STATE_PREEMPTED && CFS_RQ_RQ >= 0 && RQ_CPU >= 0)
		add_neighbour(&key, time_ns);
}

INLINE void fill_look(struct look *look, u64 task, u64 regs)
{
	u64 taken = POINTER(POINTER(task + TASK_STRUCT_UTASK) + UPROBE_TASK_RETURN_INSTANCES);

	look->faults = faults_of(task);
	read_kernel(look->registers, sizeof(struct pt_regs), regs);
#pragma nounroll
	for (u64 i = 0; i < LOOK_RETURNS; i++) {
		look->slots[i] = taken ? POINTER(taken + RETURN_INSTANCE_STACK) : 0;
		if (!taken)
			break;
		look->returns[i] = POINTER(taken + RETURN_INSTANCE_ORIG_RET_VADDR);
		taken = POINTER(taken + RETURN_INSTANCE_NEXT);
	}
}

/* A page that was never touched cannot be read, and is left as zeros. The stack may go on beyond it. */
INLINE u64 copy_stack(u8 *stack, u64 sp)
{
	u64 pages = 0;

#pragma unroll
	for (u64 i = 0; i < LOOK_PAGES; i++)
		if (read_user(stack + i * PAGE, PAGE, (sp & -PAGE) + i * PAGE) == 0)
			pages = i + 1;
	return pages;
}

INLINE void sample_current(struct pt_regs *interrupted, struct sampler_cpu *cpu)
{
	struct enrolment *enrolment = task_storage(MAP(ENROLMENTS), current_leader(), NULL, 0);
	if (!enrolment)
		return;
	u32 slot = enrolment->slot - 1;
	struct process *process = recording_process(slot);
	struct odds *odds = element(MAP(ODDS), slot);
	if (!process || !odds)
		return;
	u64 regs = (u64)user_registers(current_task()), sp = REGISTER(regs, SP);
	struct sample_key key = {(u64)current_task(), REGISTER(regs, IP), process->serial, STATE_WAITING};
	u64 chance = odds->waiting;

	if (!is_waiting(known_thread(), key.serial, sp)) {
		key.state = (s64)IP(interrupted) < 0 ? STATE_KERNEL : STATE_USER;
		chance = odds->outside;
		add_sample(&key, SAMPLING->period_ns);
		add_to_stint(known_thread(), &key, SAMPLING->period_ns);
	}
	if (random_number() % ALWAYS < chance) {
		cpu->look.weight_ns = SAMPLING->period_ns * ALWAYS / chance;
		cpu->look.serial = key.serial;
		cpu->look.state = key.state;
		fill_look(&cpu->look, key.task, regs);
		ring_write(MAP(LOOKS), &cpu->look, sizeof(cpu->look) + copy_stack(cpu->stack, sp) * PAGE, NO_WAKEUP);
	}
}

/* The cookie numbers the CPUs. Of n CPUs, each checks every nth watch, and goes on where its last tick stopped. */
int tick(struct pt_regs *interrupted)
{
	struct sampler_cpu *cpu = element(MAP(SAMPLER_CPU), 0);
	if (!cpu || !CONTROL->running)
		return 0;
	u64 first = link_cookie(interrupted), now_ns = clock_ns();

	sample_current(interrupted, cpu);
	if (cpu->cursor < first || cpu->cursor >= SAMPLING->watches)
		cpu->cursor = first;
#pragma nounroll
	for (int i = 0; i < CHECKS_PER_TICK && cpu->cursor < SAMPLING->watches; i++) {
		struct watch *watch = element(MAP(WATCHES), cpu->cursor);

		cpu->cursor += SAMPLING->cpus;
		if (watch)
			check(watch, now_ns);
	}
	return 0;
}

/* Run by user space, for a watch. If that thread is off the CPU, user space can then read its stack. */
int look_at(u64 *index)
{
	struct watch *watch = element(MAP(WATCHES), *index);
	struct look *look = &SAMPLING->look;

	look->state = watch ? scheduler_state(watch) : STATE_GONE;
	if (watch && look->state == STATE_RUNNING)
		look->cpu = FIELD(u32, watch->task + TASK_STRUCT_WAKE_CPU); /* `cpu` itself moved in Linux 5.16 */
	if (!watch || look->state >= STATE_RUNNING)
		return 0;
	look->switches = POINTER(watch->task + TASK_STRUCT_NVCSW) + POINTER(watch->task + TASK_STRUCT_NIVCSW);
	look->serial = watch->serial;
	if (watched_is_waiting(watch, look->state))
		look->state = STATE_WAITING;
	fill_look(look, watch->task, watch->regs);
	return 0;
}

/* Run by user space on the CPU of a running thread, in an interrupt, so that the thread stands still as for a tick. */
int look_here(u64 *index)
{
	struct watch *watch = element(MAP(WATCHES), *index);
	struct look *look = &SAMPLING->look;

	look->state = STATE_GONE;
	if (!watch || watch->task != (u64)current_task() || scheduler_state(watch) != STATE_RUNNING)
		return 0;
	u64 sp = REGISTER(watch->regs, SP);

	look->serial = watch->serial;
	look->state = is_waiting(known_thread(), watch->serial, sp) ? STATE_WAITING : STATE_USER;
	fill_look(look, watch->task, watch->regs);
	copy_stack(SAMPLING->stack, sp);
	return 0;
}

/* struct bpf_iter__task. The first member of `meta` is the file that user space reads. */
struct iteration {
	void **meta;
	char *task;
};

/* Run by user space, for every thread in its PID namespace. */
int find_threads(struct iteration *iteration)
{
	char *task = iteration->task;
	if (!task)
		return 0;
	struct enrolment *enrolment = task_storage(MAP(ENROLMENTS), *(void **)(task + TASK_STRUCT_GROUP_LEADER), NULL, 0);
	struct process *process = enrolment && enrolment->slot > OVERFLOW_SLOTS ? enrolled_process(enrolment) : NULL;
	if (!process)
		return 0;
	u64 *known = task_storage(MAP(THREAD_OF), task, NULL, 0), level = pid_level((u64)current_task());
	struct watch watch = {
		.task = (u64)task,
		.regs = (u64)user_registers(task),
		.serial = process->serial,
		.slot = enrolment->slot - 1,
		.kernel_tid = FIELD(u32, (u64)task + TASK_STRUCT_PID),
		.tid = number_at((u64)task, level).pid,
		.thread = known ? *known : 0,
		.faults = faults_of((u64)task),
	};

	SAMPLING->pid_level = level;
	SAMPLING->pid_namespace = number_at((u64)current_task(), level).namespace;
	write_record(*iteration->meta, &watch, sizeof(watch));
	return 0;
}
